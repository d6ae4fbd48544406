#include "protocol.hpp"

#include <algorithm>
#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>
#include <poll.h>
#include <unistd.h>

namespace {

using Json = nlohmann::ordered_json;

constexpr size_t max_line_bytes = 1 << 20;

// The parser's own errors are not used, since they quote the line, and so the key.
std::optional<Request> parse(int id, const std::string &line) {
    Json json = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!json.is_object()) return std::nullopt;
    json.emplace("max_tokens", 256);
    if (!json["key"].is_string() || !json["prompt"].is_string()) return std::nullopt;
    const Json &max_tokens = json["max_tokens"];
    if (!max_tokens.is_number_integer() || max_tokens < 1 || max_tokens > INT32_MAX)
        return std::nullopt;
    return Request{id, json["key"], json["prompt"], max_tokens};
}

} // namespace

std::optional<Request> Requests::next() {
    for (;;) {
        const size_t end = buffer_.find('\n');
        if (end == std::string::npos) {
            // One byte past the limit is enough to refuse the line when it ends.
            buffer_.resize(std::min(buffer_.size(), max_line_bytes + 1));
            if (fill()) continue;
            return std::nullopt;
        }
        const int id = lines_++;
        auto request = end <= max_line_bytes ? parse(id, buffer_.substr(0, end)) : std::nullopt;
        buffer_.erase(0, end + 1);
        if (request) return request;
        report(id, "refused",
               {{"reason", "bad_request"},
                {"message", "Send at most 1 MiB of JSON, with key, prompt and max_tokens >= 1."}});
    }
}

bool Requests::fill() {
    pollfd input{STDIN_FILENO, POLLIN, 0};
    if (closed_ || poll(&input, 1, 0) != 1) return false;
    char bytes[1 << 16];
    const ssize_t count = read(STDIN_FILENO, bytes, sizeof bytes);
    closed_ = count <= 0;
    if (!closed_)
        buffer_.append(bytes, count);
    else if (!buffer_.empty())
        buffer_ += '\n';
    return true;
}

void report(int request, const char *event, std::initializer_list<Field> fields) {
    Json json{{"request", request}, {"event", event}};
    for (const Field &field : fields)
        std::visit([&](const auto &value) { json[field.first] = value; }, field.second);
    json["at_ns"] = now_ns();
    std::cout << json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace)
              << std::endl;
}

int64_t now_ns() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

std::string take_whole_characters(std::string &bytes) {
    size_t whole = bytes.size();
    for (size_t back = 1; back <= std::min<size_t>(3, bytes.size()); back++) {
        const unsigned char byte = bytes[bytes.size() - back];
        if ((byte & 0xc0) == 0x80) continue;
        const size_t needed = byte >= 0xf0 ? 4 : byte >= 0xe0 ? 3 : byte >= 0xc0 ? 2 : 1;
        if (needed > back) whole -= back;
        break;
    }
    std::string text = bytes.substr(0, whole);
    bytes.erase(0, whole);
    return text;
}
