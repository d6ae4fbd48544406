// Stands in for a server's network: requests come on standard input, and events go to standard
// output, one JSON object to a line.

#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <variant>

struct Request {
    int id = 0; // counts lines from 0
    std::string key;
    std::string prompt;
    int max_tokens = 0;
};

class Requests {
  public:
    // The next request, if all of it has come. Never blocks. Bad lines are refused, and skipped.
    std::optional<Request> next();
    bool finished() const { return closed_ && buffer_.empty(); }

  private:
    bool fill();

    std::string buffer_;
    int lines_ = 0;
    bool closed_ = false;
};

using Field = std::pair<const char *, std::variant<int64_t, std::string>>;

// Writes one event, with the time as `at_ns`.
void report(int request, const char *event, std::initializer_list<Field> fields = {});

// CLOCK_MONOTONIC, which other processes can compare with their own readings.
int64_t now_ns();

// Removes and returns all but an unfinished last character, since tokens can split one.
std::string take_whole_characters(std::string &bytes);
