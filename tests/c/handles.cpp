// The C++ handles own what they hold, and deny when they hold nothing.

#include "support.h"

#include <haltgate.hpp>
#include <poll.h>
#include <type_traits>
#include <vector>

using namespace std::chrono_literals;
using namespace std::string_view_literals;

static_assert(!std::is_copy_constructible_v<haltgate::Permit>);
static_assert(std::is_nothrow_move_constructible_v<haltgate::Permit>);
static_assert(!std::is_constructible_v<bool, haltgate::Permit>, "`if (permit)` would be no check");
static_assert(!std::is_convertible_v<haltgate::Verdict, int>);

static void handles_follow_a_grant_to_its_end() {
    const haltgate_options options = test_options();
    const auto gate = haltgate::Gate::connect(&options);
    const haltgate::Wakeups wakeups(gate);
    EXPECT(gate && wakeups && gate.lease_remaining_ms() > 0 && gate.problem().empty());
    const reply key = ask("grant", "{}");
    std::vector<haltgate::Permit> permits;
    permits.push_back(gate.admit(key.text, "m"));
    permits.push_back(gate.attach(permits[0].ticket(), "m"));
    for (const auto &permit : permits) permit.set_prompt(1);
    for (const auto &permit : permits)
        EXPECT(permit.admitted() && permit.wait() && permit.spend(2));

    ask("pause", key.text);
    const haltgate::Verdict held = permits[0].wait(-1ms);
    EXPECT(!held && held.is_held() && held.name() == "paused"sv && !permits[0].must_end(held));
    ask("resume", key.text);
    EXPECT(permits[0].wait());
    permits[0].close();
    EXPECT(permits[0].check().reason() == HALTGATE_REASON_CLOSED);

    wakeups.clear();
    ask("revoke", key.text);
    pollfd watched{wakeups.fd(), POLLIN, 0};
    EXPECT(poll(&watched, 1, TIMEOUT_MS) == 1);
    const haltgate::Verdict revoked = permits[1].check();
    EXPECT(!revoked && revoked.http_status() == 403 && permits[1].must_end(revoked));

    const std::string metrics = gate.metrics();
    EXPECT(metrics.find("haltgate_gate_revision ") != std::string::npos && metrics.back() == '\n');
    gate.close();
    EXPECT(ask("spent", key.text).text == "4"sv);
}

static void empty_handles_deny() {
    haltgate_options options = test_options();
    auto gate = haltgate::Gate::connect(&options);
    const reply key = ask("grant", "{}");

    const haltgate::Permit refused = gate.admit("hg_nobody", "m");
    EXPECT(!refused.admitted() && !refused.spend(0) && refused.ticket().empty());
    EXPECT(refused.wait().reason() == HALTGATE_REASON_UNKNOWN_KEY);

    haltgate::Permit moved = gate.admit(key.text, "m");
    const haltgate::Permit kept = std::move(moved);
    EXPECT(kept.check() && !moved.check() && moved.must_end(moved.check()));
    EXPECT(!haltgate::Permit().check() && !haltgate::Verdict() && haltgate::Verdict().is_final());

    options.size = 0;
    gate = haltgate::Gate::start(&options);
    EXPECT(!gate && gate.error().code == HALTGATE_ERROR_CONFIG && !haltgate::Wakeups(gate));
    EXPECT(!gate.admit(key.text, "m").check() && gate.metrics().empty());
    EXPECT(kept.check().reason() == HALTGATE_REASON_CLOSED);
}

int main(int argc, char **argv) {
    SCENARIO(handles_follow_a_grant_to_its_end);
    SCENARIO(empty_handles_deny);
    return 2;
}
