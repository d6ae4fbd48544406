// Continuous batching with a gate in it: this and engine.cpp are the part to copy.
//
// A token leaves through `release` alone, and only on the verdict that charged it.

#pragma once

#include <haltgate.hpp>
#include <map>
#include <optional>

#include "model.hpp"
#include "protocol.hpp"

class Engine {
  public:
    Engine(const haltgate::Gate &gate, Model &model)
        : gate_(gate), model_(model), model_name_(model.name()) {}

    bool is_empty() const { return sequences_.empty(); }
    bool has_room() const { return int(sequences_.size()) < model_.options().slots; }

    // Admits or refuses a request. Call only if there is room.
    void submit(const Request &request);

    // Advances each sequence that the gate allows. False means that none could move.
    bool step();

    // How long held sequences can be left alone, if no wake-up comes.
    uint64_t idle_timeout_ms() const;

  private:
    struct Sequence {
        int request = 0;
        haltgate::Permit permit;
        Tokens prompt;
        int max_tokens = 0;

        uint64_t owed = 0;               // for the prompt, or for `next`
        std::optional<llama_token> next; // predicted, and yet to be released
        bool is_finished = false;        // its end, too, needs an Allow
        int released = 0;
        std::string unsent; // the start of a character
        haltgate_reason held_for = HALTGATE_REASON_NONE;
    };

    std::vector<llama_seq_id> charge_and_release();
    void hold_or_end(llama_seq_id slot, haltgate::Verdict verdict);
    void release(Sequence &sequence, int64_t checked_ns);
    void decode(const std::vector<llama_seq_id> &slots);
    void prefill(llama_seq_id slot);
    void accept(llama_seq_id slot, llama_token token);
    void end(llama_seq_id slot, const char *reason);

    const haltgate::Gate &gate_;
    Model &model_;
    const std::string model_name_;
    std::map<llama_seq_id, Sequence> sequences_;
};
