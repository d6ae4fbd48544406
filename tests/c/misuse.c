// Bad arguments deny, and are neither read nor written past what they hold.

#include "fixture.h"

static void null_handles_deny(void) {
    EXPECT_REFUSED(haltgate_permit_check(NULL, &reason), INTERNAL);
    haltgate_permit_set_prompt(NULL, 1);
    EXPECT_REFUSED(haltgate_permit_spend(NULL, 0, &reason), INTERNAL);
    EXPECT_REFUSED(haltgate_permit_wait(NULL, HALTGATE_FOREVER, &reason), INTERNAL);
    EXPECT_REFUSED(haltgate_gate_admit(NULL, TEXT("k"), TEXT("m"), &reason), INTERNAL);
    EXPECT_REFUSED(haltgate_gate_admit_ignoring_scope(NULL, TEXT("k"), &reason), INTERNAL);
    EXPECT_REFUSED(haltgate_gate_attach(NULL, TEXT("t1.1.1.1.1"), TEXT("m"), &reason), INTERNAL);
    EXPECT_REFUSED(haltgate_gate_attach_ignoring_scope(NULL, TEXT("t1.1.1.1.1"), &reason),
                   INTERNAL);
    EXPECT(!haltgate_permit_check(NULL, NULL));
    EXPECT(!haltgate_gate_check_batch(NULL, NULL, 0, NULL, NULL));
    EXPECT(!haltgate_gate_lease_remaining_ms(NULL) && !haltgate_permit_grace_remaining_ms(NULL));
    EXPECT(!haltgate_permit_tree(NULL));
    EXPECT(haltgate_permit_must_end(NULL, HALTGATE_REASON_NONE));

    char text[] = "unwritten";
    EXPECT(!haltgate_permit_ticket(NULL, text, sizeof text) && text[0] == '\0');
    EXPECT(!haltgate_gate_metrics(NULL, NULL, 9) && !haltgate_gate_problem(NULL, NULL, 9));
    haltgate_error error;
    EXPECT(!haltgate_gate_wakeups(NULL, &error) && error.code == HALTGATE_ERROR_CONFIG);
    EXPECT(haltgate_wakeups_fd(NULL) == -1);

    haltgate_wakeups_clear(NULL);
    haltgate_wakeups_free(NULL);
    haltgate_permit_close(NULL);
    haltgate_permit_free(NULL);
    haltgate_gate_close(NULL);
    haltgate_gate_free(NULL);

    // The last would be `paused`, if it were cut to a byte.
    const haltgate_reason unknown[] = {10, UINT32_MAX, 256 + HALTGATE_REASON_PAUSED};
    for (size_t i = 0; i < 3; i++) {
        EXPECT(haltgate_reason_is_final(unknown[i]) && !haltgate_reason_is_held(unknown[i]));
        EXPECT(strcmp(haltgate_reason_name(unknown[i]), "internal") == 0);
    }
}

static void bad_text_and_lengths_deny(void) {
    haltgate_gate *gate = connected();
    // On the heap, where Valgrind sees a read past the end.
    char *key = strdup(ask("grant", "{}").text), *model = strdup("m");
    haltgate_permit *permit = admitted(gate, key);
    const size_t length = haltgate_permit_ticket(permit, NULL, 0);
    char *ticket = malloc(length + 1);
    EXPECT(haltgate_permit_ticket(permit, ticket, length) == length && ticket[0] == '\0');
    EXPECT(haltgate_permit_ticket(permit, ticket, SIZE_MAX) == length && ticket[0] == '\0');
    EXPECT(haltgate_permit_ticket(permit, ticket, length + 1) == strlen(ticket));

    const size_t bad_lengths[] = {HALTGATE_MAX_TEXT_BYTES + 1, SIZE_MAX / 2, SIZE_MAX};
    for (size_t i = 0; i < 3; i++) {
        const size_t bad = bad_lengths[i];
        EXPECT_REFUSED(haltgate_gate_admit(gate, key, bad, TEXT(model), &reason), UNKNOWN_KEY);
        EXPECT_REFUSED(haltgate_gate_admit_ignoring_scope(gate, key, bad, &reason), UNKNOWN_KEY);
        EXPECT_REFUSED(haltgate_gate_admit(gate, TEXT(key), model, bad, &reason), OUT_OF_SCOPE);
        EXPECT_REFUSED(haltgate_gate_attach(gate, ticket, bad, TEXT(model), &reason), INTERNAL);
        EXPECT_REFUSED(haltgate_gate_attach(gate, TEXT(ticket), model, bad, &reason), OUT_OF_SCOPE);
    }
    EXPECT_REFUSED(haltgate_gate_admit(gate, TEXT(key) - 1, TEXT(model), &reason), UNKNOWN_KEY);
    EXPECT_REFUSED(haltgate_gate_admit(gate, TEXT(key) + 1, TEXT(model), &reason), UNKNOWN_KEY);
    EXPECT_REFUSED(haltgate_gate_admit(gate, NULL, 8, TEXT(model), &reason), UNKNOWN_KEY);
    EXPECT_REFUSED(haltgate_gate_admit(gate, TEXT("\xff"), TEXT(model), &reason), UNKNOWN_KEY);
    EXPECT_REFUSED(haltgate_gate_admit(gate, TEXT(key), NULL, 0, &reason), OUT_OF_SCOPE);
    EXPECT_REFUSED(haltgate_gate_admit(gate, TEXT(key), TEXT("\xc3"), &reason), OUT_OF_SCOPE);
    EXPECT_REFUSED(haltgate_gate_attach(gate, TEXT(ticket), NULL, 0, &reason), OUT_OF_SCOPE);
    EXPECT_REFUSED(haltgate_gate_attach(gate, TEXT(ticket), TEXT("\xff"), &reason), OUT_OF_SCOPE);
    EXPECT_REFUSED(haltgate_gate_attach(gate, TEXT(key), TEXT(model), &reason), INTERNAL);
    EXPECT_REFUSED(haltgate_gate_attach_ignoring_scope(gate, NULL, 8, &reason), INTERNAL);
    EXPECT_REFUSED(haltgate_gate_attach_ignoring_scope(gate, TEXT("\xff"), &reason), INTERNAL);

    const haltgate_permit *one[] = {permit};
    const uint64_t tokens[] = {1};
    haltgate_verdict verdict = 1;
    EXPECT_REFUSED(haltgate_gate_check_batch(NULL, one, 1, &verdict, &reason) || verdict, INTERNAL);
    EXPECT_REFUSED(haltgate_gate_check_batch(gate, NULL, 1, NULL, &reason), INTERNAL);
    EXPECT_REFUSED(haltgate_gate_spend_batch(gate, one, NULL, 1, NULL, &reason), INTERNAL);
    EXPECT(!haltgate_gate_check_batch(gate, one, HALTGATE_MAX_BATCH + 1, &verdict, &reason));
    EXPECT(!haltgate_gate_spend_batch(gate, one, tokens, SIZE_MAX, &verdict, &reason));
    EXPECT_ALLOWED(haltgate_gate_check_batch(gate, one, 1, NULL, &reason));
    EXPECT(haltgate_permit_must_end(permit, 256 + HALTGATE_REASON_PAUSED));

    haltgate_permit_free(permit);
    haltgate_gate_free(gate);
    EXPECT(atoi(ask("spent", key).text) == 0);
    free(key);
    free(model);
    free(ticket);
}

static bool fails(const haltgate_options *options, haltgate_error_code code, const char *text) {
    haltgate_error error;
    const bool failed = !haltgate_gate_connect(options, &error);
    return failed && error.code == code && strstr(error.message, text) &&
           !strstr(error.message, "secret");
}

#define OPTIONS(...) (&(haltgate_options){.size = sizeof(haltgate_options), __VA_ARGS__})
#define EXPECT_INVALID(options, text) EXPECT(fails(options, HALTGATE_ERROR_CONFIG, text))

static void bad_options_say_what_is_wrong(void) {
    EXPECT_INVALID(&(haltgate_options){0}, ".size");
    EXPECT_INVALID(&(haltgate_options){.size = sizeof(haltgate_options) - 1}, ".size");
    EXPECT_INVALID(&(haltgate_options){.size = SIZE_MAX}, ".size");
    EXPECT_INVALID(OPTIONS(.url_length = 4), ".url is NULL");
    EXPECT_INVALID(OPTIONS(.url = TEXT("secret")), "the URL must look like");
    EXPECT_INVALID(OPTIONS(.token = "secret"), ".token is not NULL, but has no length");
    EXPECT_INVALID(OPTIONS(.token = "secret", SIZE_MAX), ".token is longer");
    EXPECT_INVALID(OPTIONS(.token = TEXT("secret\xff")), ".token is not UTF-8");
    EXPECT_INVALID(OPTIONS(.name = TEXT("\xff")), ".name is not UTF-8");
    EXPECT(fails(OPTIONS(.token = TEXT("secret"), .timeout_ms = TIMEOUT_MS),
                 HALTGATE_ERROR_REFUSED, "refused the token"));

    char https[64];
    snprintf(https, sizeof https, "https%s", getenv("HALTGATE_URL") + strlen("http"));
    EXPECT_INVALID(OPTIONS(.url = TEXT(https), .ca_file = TEXT("no-ca.pem")), "no-ca.pem");
    EXPECT_INVALID(OPTIONS(.url = TEXT(https), .ca_file = TEXT("/dev/null"),
                           .cert_file = TEXT("/dev/null"), .key_file = TEXT("no-key.pem")),
                   "no-key.pem");

    struct {
        haltgate_options known;
        uint64_t added;
    } later = {test_options(), 1};
    later.known.size = sizeof later;
    EXPECT_INVALID(&later.known, "newer libhaltgate");
    later.added = 0;
    haltgate_gate *gate = haltgate_gate_connect(&later.known, NULL);
    EXPECT(gate);
    haltgate_gate_free(gate);

    ask("kill", "");
    EXPECT(fails(OPTIONS(.timeout_ms = 50), HALTGATE_ERROR_TIMED_OUT, "within 50ms"));
}

int main(int argc, char **argv) {
    SCENARIO(null_handles_deny);
    SCENARIO(bad_text_and_lengths_deny);
    SCENARIO(bad_options_say_what_is_wrong);
    return 2;
}
