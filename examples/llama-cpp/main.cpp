// A llama.cpp engine whose every token passes a Haltgate gate.

#include <algorithm>
#include <charconv>
#include <climits>
#include <iostream>
#include <poll.h>
#include <stdexcept>
#include <unistd.h>

#include "engine.hpp"

namespace {

constexpr const char *usage =
    R"(usage: gated-llama MODEL.gguf [--slots N] [--context N] [--prefill-chunk N] [--threads N]

Reads lines of {"key": "hg_...", "prompt": "...", "max_tokens": 64} from standard input.
HALTGATE_URL and HALTGATE_TOKEN_FILE say where the control plane is, and who this gate is.)";

ModelOptions parse_options(const std::vector<std::string> &arguments) {
    if (arguments.size() % 2 != 1 || arguments[0][0] == '-') throw std::runtime_error(usage);
    ModelOptions options{arguments[0]};
    const std::map<std::string, std::pair<int *, int>> limited = {
        {"--slots", {&options.slots, 256}},
        {"--context", {&options.context, 1 << 20}},
        {"--prefill-chunk", {&options.prefill_chunk, 1 << 20}},
        {"--threads", {&options.threads, 512}},
    };
    for (size_t i = 1; i < arguments.size(); i += 2) {
        const std::string &name = arguments[i], &text = arguments[i + 1];
        if (!limited.count(name)) throw std::runtime_error(usage);
        const auto [value, most] = limited.at(name);
        const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), *value);
        if (error != std::errc() || *end != '\0' || *value < 1 || *value > most)
            throw std::runtime_error(name + " takes a number from 1 to " + std::to_string(most));
    }
    return options;
}

void serve(const ModelOptions &options) {
    Model model(options);
    const auto gate = haltgate::Gate::connect();
    if (!gate) throw std::runtime_error(gate.error().message);
    if (gate.is_observing()) std::cerr << "this gate only observes, and enforces nothing\n";
    const haltgate::Wakeups wakeups(gate);
    if (!wakeups) throw std::runtime_error(wakeups.error().message);

    Engine engine(gate, model);
    Requests requests;
    for (;;) {
        // Before the permits are asked, so that a change after that ends the sleep below.
        wakeups.clear();
        while (const auto request = engine.has_room() ? requests.next() : std::nullopt)
            engine.submit(*request);
        if (requests.finished() && engine.is_empty()) return;
        if (engine.step()) continue;

        const bool listening = engine.has_room() && !requests.finished();
        pollfd watched[] = {{wakeups.fd(), POLLIN, 0}, {listening ? STDIN_FILENO : -1, POLLIN, 0}};
        poll(watched, 2, std::min<uint64_t>(engine.idle_timeout_ms(), INT_MAX));
    }
}

} // namespace

int main(int argc, char **argv) {
    try {
        serve(parse_options({argv + 1, argv + argc}));
    } catch (const std::exception &error) {
        std::cerr << error.what() << '\n';
        return 1;
    }
}
