// The C half of overhead.rs: loops that call the shared library as an engine would. Each returns
// how many of its calls were allowed.

#include <haltgate.h>

enum { BATCH = 256 };

static haltgate_gate *gate;
static const haltgate_permit *permits[BATCH];

bool caller_connect(const haltgate_options *options, const char *key, size_t key_length) {
    gate = haltgate_gate_connect(options, NULL);
    for (size_t i = 0; i < BATCH; i++)
        permits[i] = haltgate_gate_admit(gate, key, key_length, "m", 1, NULL);
    return gate;
}

uint32_t caller_check(uint32_t calls) {
    uint32_t allowed = 0;
    haltgate_reason reason;
    while (calls--) allowed += haltgate_permit_check(permits[0], &reason);
    return allowed;
}

uint32_t caller_spend(uint32_t calls) {
    uint32_t allowed = 0;
    haltgate_reason reason;
    while (calls--) allowed += haltgate_permit_spend(permits[0], 1, &reason);
    return allowed;
}

uint32_t caller_check_batch(uint32_t calls) {
    uint32_t allowed = 0;
    haltgate_verdict verdicts[BATCH];
    haltgate_reason reasons[BATCH];
    while (calls--) allowed += haltgate_gate_check_batch(gate, permits, BATCH, verdicts, reasons);
    return allowed;
}
