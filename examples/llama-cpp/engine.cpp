#include "engine.hpp"

#include <algorithm>

using namespace std::chrono_literals;

// A prompt with more is refused unread, since tokenizing it would hold up every sequence.
constexpr size_t max_bytes_per_token = 16;

void Engine::submit(const Request &request) {
    Sequence sequence;
    sequence.request = request.id;
    sequence.permit = gate_.admit(request.key, model_name_);
    if (!sequence.permit.admitted()) {
        const haltgate::Verdict refusal = sequence.permit.check();
        return report(request.id, "refused",
                      {{"reason", refusal.name()}, {"message", refusal.description()}});
    }

    const int context = model_.options().context;
    if (request.prompt.size() <= context * max_bytes_per_token)
        sequence.prompt = model_.tokenize(request.prompt);
    const int room = context - int(sequence.prompt.size());
    if (sequence.prompt.empty() || room < 1)
        return report(request.id, "refused",
                      {{"reason", "bad_request"},
                       {"message", "The prompt is empty, or does not fit in the context."}});
    sequence.max_tokens = std::min(request.max_tokens, room);
    sequence.owed = sequence.prompt.size();
    sequence.permit.set_prompt(sequence.owed);
    sequence.permit.set_request_id(std::to_string(request.id));
    report(request.id, "admitted", {{"prompt_tokens", int64_t(sequence.prompt.size())}});

    llama_seq_id slot = 0;
    while (sequences_.count(slot)) slot++;
    sequences_.emplace(slot, std::move(sequence));
}

bool Engine::step() {
    const size_t before = sequences_.size();
    std::vector<llama_seq_id> decoding, prefilling;
    for (const llama_seq_id slot : charge_and_release())
        (sequences_.at(slot).next ? decoding : prefilling).push_back(slot);

    // An abort stops all that the context is computing, so a prompt shares its batch with nobody.
    if (!decoding.empty()) decode(decoding);
    for (const llama_seq_id slot : prefilling) prefill(slot);
    return !decoding.empty() || !prefilling.empty() || sequences_.size() < before;
}

uint64_t Engine::idle_timeout_ms() const {
    // The grace is the gate's, so any permit will do.
    return is_empty() ? HALTGATE_FOREVER : sequences_.begin()->second.permit.grace_remaining_ms();
}

// Checks and charges every sequence in one call, and releases the tokens that were paid for.
// Returns the slots that may compute.
std::vector<llama_seq_id> Engine::charge_and_release() {
    std::vector<llama_seq_id> slots, allowed;
    std::vector<const haltgate_permit *> permits;
    std::vector<uint64_t> owed;
    for (const auto &[slot, sequence] : sequences_) {
        slots.push_back(slot);
        permits.push_back(sequence.permit.get());
        owed.push_back(sequence.owed);
    }
    std::vector<haltgate_verdict> verdicts(slots.size());
    std::vector<haltgate_reason> reasons(slots.size());
    const int64_t checked_ns = now_ns();
    haltgate_gate_spend_batch(gate_.get(), permits.data(), owed.data(), slots.size(),
                              verdicts.data(), reasons.data());

    for (size_t i = 0; i < slots.size(); i++) {
        if (!verdicts[i]) {
            hold_or_end(slots[i], {verdicts[i], reasons[i]});
            continue;
        }
        Sequence &sequence = sequences_.at(slots[i]);
        sequence.owed = 0;
        if (std::exchange(sequence.held_for, HALTGATE_REASON_NONE) != HALTGATE_REASON_NONE)
            report(sequence.request, "resumed");
        if (sequence.next) release(sequence, checked_ns);
        if (sequence.is_finished)
            end(slots[i], "stop");
        else if (sequence.released == sequence.max_tokens)
            end(slots[i], "length");
        else
            allowed.push_back(slots[i]);
    }
    return allowed;
}

// A held sequence keeps its KV cells and its next token, so it resumes exactly where it was.
void Engine::hold_or_end(llama_seq_id slot, haltgate::Verdict verdict) {
    Sequence &sequence = sequences_.at(slot);
    if (sequence.permit.must_end(verdict)) return end(slot, verdict.name());

    // A stop that has yet to be committed. The verdict that follows it says what it was.
    if (verdict.reason() == HALTGATE_REASON_STOPPING) return;
    if (verdict.reason() == HALTGATE_REASON_REFILLING ||
        verdict.reason() == HALTGATE_REASON_THROTTLED)
        // A spend does no I/O. A wait, however short, has the gate ask for the tokens at once.
        (void)sequence.permit.wait(0ms);
    else if (std::exchange(sequence.held_for, verdict.reason()) != verdict.reason())
        report(sequence.request, "held", {{"reason", verdict.name()}});
}

void Engine::release(Sequence &sequence, int64_t checked_ns) {
    sequence.released++;
    sequence.unsent += model_.piece(*sequence.next);
    report(sequence.request, "token",
           {{"text", take_whole_characters(sequence.unsent)}, {"checked_ns", checked_ns}});
}

void Engine::decode(const std::vector<llama_seq_id> &slots) {
    std::vector<Model::Row> rows;
    for (const llama_seq_id slot : slots) rows.push_back({slot, *sequences_.at(slot).next, true});
    // A step is short, and one sequence's stop must not cost the others theirs.
    model_.read(rows, [] { return true; });
    for (size_t row = 0; row < slots.size(); row++) accept(slots[row], model_.predict(row));
}

// Reads the next chunk of a prompt, unless the permit stops it on the way.
void Engine::prefill(llama_seq_id slot) {
    const Sequence &sequence = sequences_.at(slot);
    const int length = sequence.prompt.size(), from = model_.kv_cells(slot);
    const int to = std::min(length, from + model_.options().prefill_chunk);
    std::vector<Model::Row> rows;
    for (int i = from; i < to; i++) rows.push_back({slot, sequence.prompt[i], i + 1 == length});

    report(sequence.request, "prefill", {{"from", from}, {"to", to}});
    // This is asked hundreds of times for each batch, so it checks and does not charge.
    if (!model_.read(rows, [&] { return bool(sequence.permit.check()); }))
        report(sequence.request, "aborted"); // The next step finds out why.
    else if (to == length)
        accept(slot, model_.predict(rows.size() - 1));
}

void Engine::accept(llama_seq_id slot, llama_token token) {
    Sequence &sequence = sequences_.at(slot);
    sequence.is_finished = model_.ends_text(token);
    sequence.next = sequence.is_finished ? std::nullopt : std::optional(token);
    sequence.owed = sequence.next ? 1 : 0;
}

void Engine::end(llama_seq_id slot, const char *reason) {
    const int request = sequences_.at(slot).request, cells = model_.kv_cells(slot);
    sequences_.erase(slot);
    model_.forget(slot);
    report(request, "end", {{"reason", reason}, {"kv_cells_freed", cells - model_.kv_cells(slot)}});
}
