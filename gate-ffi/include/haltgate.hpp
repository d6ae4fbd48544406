// Owning C++17 handles for haltgate.h, which has the rules for threads and blocking.
//
// The gate's failures are never exceptions. A handle that could not be made, or was moved from,
// denies, so forgetting to test it lets no token out. A Permit is no verdict, and is not a bool.

#ifndef HALTGATE_HPP
#define HALTGATE_HPP

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "haltgate.h"

namespace haltgate {

namespace detail {

template <auto release> struct Deleter {
    template <class Handle> void operator()(Handle *handle) const noexcept { release(handle); }
};

template <class Handle, auto release> using Owned = std::unique_ptr<Handle, Deleter<release>>;

// Loops, since the text may have grown by the time that there is room for it.
template <class Handle>
std::string copy_out(size_t (*copy)(const Handle *, char *, size_t), const Handle *handle) {
    std::string text;
    for (;;) {
        const size_t room = text.size();
        text.resize(copy(handle, text.data(), room + 1));
        if (text.size() <= room) return text;
    }
}

} // namespace detail

// True only if a token may be released.
class [[nodiscard]] Verdict {
  public:
    Verdict() noexcept = default;
    Verdict(haltgate_verdict allowed, haltgate_reason reason) noexcept
        : allowed_(allowed == 1), reason_(reason) {}

    explicit operator bool() const noexcept { return allowed_; }
    bool is_final() const noexcept { return haltgate_reason_is_final(reason_); }
    bool is_held() const noexcept { return haltgate_reason_is_held(reason_); }
    haltgate_reason reason() const noexcept { return reason_; }
    const char *name() const noexcept { return haltgate_reason_name(reason_); }
    const char *description() const noexcept { return haltgate_reason_description(reason_); }
    int http_status() const noexcept { return haltgate_reason_http_status(reason_); }

  private:
    bool allowed_ = false;
    haltgate_reason reason_ = HALTGATE_REASON_INTERNAL;
};

// One request's right to generate. If the request was refused, every verdict is that refusal.
class Permit {
  public:
    Permit() noexcept = default;

    // Whether the request was admitted. It is no check.
    bool admitted() const noexcept { return handle_ != nullptr; }

    Verdict check() const noexcept { return ask(haltgate_permit_check); }
    Verdict spend(uint64_t tokens) const noexcept { return ask(haltgate_permit_spend, tokens); }
    void set_prompt(uint64_t tokens) const noexcept { haltgate_permit_set_prompt(get(), tokens); }
    void set_request_id(std::string_view id) const noexcept {
        haltgate_permit_set_request_id(get(), id.data(), id.size());
    }
    Verdict
    wait(std::chrono::milliseconds timeout = std::chrono::milliseconds::max()) const noexcept {
        return ask(haltgate_permit_wait, timeout.count() < 0 ? 0 : uint64_t(timeout.count()));
    }

    // Whether to end the request after this verdict: it is final, or an outage is past its grace.
    bool must_end(Verdict verdict) const noexcept {
        return haltgate_permit_must_end(get(), verdict.reason());
    }
    uint64_t grace_remaining_ms() const noexcept {
        return haltgate_permit_grace_remaining_ms(get());
    }

    uint64_t resets_at() const noexcept { return haltgate_permit_resets_at(get()); }
    uint64_t tree() const noexcept { return haltgate_permit_tree(get()); }
    std::string ticket() const { return detail::copy_out(haltgate_permit_ticket, get()); }
    void close() const noexcept { haltgate_permit_close(get()); }
    const haltgate_permit *get() const noexcept { return handle_.get(); }

  private:
    friend class Gate;

    template <class Call, class... Arguments> explicit Permit(Call call, Arguments... arguments) {
        haltgate_reason reason = HALTGATE_REASON_INTERNAL;
        handle_.reset(call(arguments..., &reason));
        if (!handle_) refusal_ = reason;
    }

    template <class Call, class... Arguments>
    Verdict ask(Call call, Arguments... arguments) const noexcept {
        haltgate_reason reason = refusal_;
        const haltgate_verdict allowed = handle_ ? call(get(), arguments..., &reason) : 0;
        return {allowed, reason};
    }

    detail::Owned<haltgate_permit, haltgate_permit_free> handle_;
    haltgate_reason refusal_ = HALTGATE_REASON_INTERNAL;
};

// For batches, and the calls that ignore scope, pass `get()` to haltgate.h.
class Gate {
  public:
    static Gate connect(const haltgate_options *options = nullptr) noexcept {
        return Gate(haltgate_gate_connect, options);
    }
    static Gate start(const haltgate_options *options = nullptr) noexcept {
        return Gate(haltgate_gate_start, options);
    }

    explicit operator bool() const noexcept { return handle_ != nullptr; }
    const haltgate_error &error() const noexcept { return error_; }

    [[nodiscard]] Permit admit(std::string_view key, std::string_view model) const noexcept {
        return Permit(haltgate_gate_admit, get(), key.data(), key.size(), model.data(),
                      model.size());
    }
    [[nodiscard]] Permit attach(std::string_view ticket, std::string_view model) const noexcept {
        return Permit(haltgate_gate_attach, get(), ticket.data(), ticket.size(), model.data(),
                      model.size());
    }

    uint64_t lease_remaining_ms() const noexcept { return haltgate_gate_lease_remaining_ms(get()); }
    bool is_observing() const noexcept { return haltgate_gate_is_observing(get()) != 0; }
    std::string problem() const { return detail::copy_out(haltgate_gate_problem, get()); }
    std::string metrics() const { return detail::copy_out(haltgate_gate_metrics, get()); }
    void close() const noexcept { haltgate_gate_close(get()); }
    const haltgate_gate *get() const noexcept { return handle_.get(); }

  private:
    Gate(decltype(haltgate_gate_connect) *make, const haltgate_options *options) noexcept {
        handle_.reset(make(options, &error_));
    }

    detail::Owned<haltgate_gate, haltgate_gate_free> handle_;
    haltgate_error error_{};
};

// When `fd()` is readable, call `clear()`, and then ask the permits.
class Wakeups {
  public:
    explicit Wakeups(const Gate &gate) noexcept {
        handle_.reset(haltgate_gate_wakeups(gate.get(), &error_));
    }

    explicit operator bool() const noexcept { return handle_ != nullptr; }
    const haltgate_error &error() const noexcept { return error_; }

    int fd() const noexcept { return haltgate_wakeups_fd(handle_.get()); }
    void clear() const noexcept { haltgate_wakeups_clear(handle_.get()); }

  private:
    detail::Owned<haltgate_wakeups, haltgate_wakeups_free> handle_;
    haltgate_error error_{};
};

} // namespace haltgate

#endif // HALTGATE_HPP
