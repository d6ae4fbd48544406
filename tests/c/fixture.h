// Short forms of the calls that every C scenario makes.

#define _GNU_SOURCE
#include "support.h"

#include <poll.h>

#define TEXT(string) string, strlen(string)

// Where a scenario's calls write their reason.
static haltgate_reason reason;

// `call` returns 0 or NULL, and overwrites the reason with this one.
#define EXPECT_REFUSED(call, why)                                                                  \
    EXPECT((reason = HALTGATE_REASON_NONE, !(call)) && reason == HALTGATE_REASON_##why)

#define EXPECT_ALLOWED(call)                                                                       \
    EXPECT((reason = HALTGATE_REASON_INTERNAL, (call) == 1) && reason == HALTGATE_REASON_NONE)

static inline haltgate_gate *connected(void) {
    const haltgate_options options = test_options();
    haltgate_error error = {HALTGATE_ERROR_INTERNAL, "unwritten"};
    haltgate_gate *gate = haltgate_gate_connect(&options, &error);
    fputs(error.message, stderr);
    EXPECT(gate && error.code == HALTGATE_ERROR_NONE);
    return gate;
}

static inline haltgate_permit *admitted(const haltgate_gate *gate, const char *key) {
    haltgate_permit *permit = haltgate_gate_admit(gate, TEXT(key), TEXT("m"), &reason);
    EXPECT(permit && reason == HALTGATE_REASON_NONE);
    return permit;
}

static inline bool readable(const haltgate_wakeups *wakeups, int timeout_ms) {
    struct pollfd watched = {.fd = haltgate_wakeups_fd(wakeups), .events = POLLIN};
    return poll(&watched, 1, timeout_ms) == 1 && watched.revents == POLLIN;
}

// An event loop: sleeps on the descriptor until the permit's check gives this reason.
static inline void await_reason(const haltgate_gate *gate, const haltgate_permit *permit,
                                haltgate_reason wanted) {
    haltgate_wakeups *wakeups = haltgate_gate_wakeups(gate, NULL);
    while (haltgate_permit_check(permit, &reason) != (wanted == HALTGATE_REASON_NONE) ||
           reason != wanted) {
        EXPECT(readable(wakeups, TIMEOUT_MS));
        haltgate_wakeups_clear(wakeups);
    }
    haltgate_wakeups_free(wakeups);
}
