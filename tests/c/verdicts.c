// What an engine written in C sees as its grants are stopped, paused and capped.

#include "fixture.h"

#include <pthread.h>

static void revoke_stops_one_permit_and_spares_the_other(void) {
    haltgate_gate *gate = connected();
    const reply stopped = ask("grant", "{}"), spared = ask("grant", "{}");
    haltgate_permit *first = admitted(gate, stopped.text), *second = admitted(gate, spared.text);
    const haltgate_permit *both[] = {first, second};
    EXPECT_ALLOWED(haltgate_permit_check(first, &reason));
    EXPECT(haltgate_gate_check_batch(gate, both, 2, NULL, NULL) == 1);

    ask("revoke", stopped.text);

    EXPECT_REFUSED(haltgate_permit_check(first, &reason), REVOKED);
    EXPECT_REFUSED(haltgate_permit_wait(first, HALTGATE_FOREVER, &reason), REVOKED);
    EXPECT_REFUSED(haltgate_gate_admit(gate, TEXT(stopped.text), TEXT("m"), &reason), REVOKED);
    EXPECT(haltgate_reason_is_final(reason) && !haltgate_reason_is_held(reason));
    EXPECT(strcmp(haltgate_reason_name(reason), "revoked") == 0);
    EXPECT(strstr(haltgate_reason_description(reason), "was revoked"));
    EXPECT(haltgate_reason_http_status(reason) == 403);

    haltgate_verdict verdicts[2];
    haltgate_reason reasons[2];
    EXPECT(!haltgate_gate_spend_batch(gate, both, (uint64_t[]){3, 5}, 2, verdicts, reasons));
    EXPECT(verdicts[0] == 0 && reasons[0] == HALTGATE_REASON_REVOKED);
    EXPECT(verdicts[1] == 1 && reasons[1] == HALTGATE_REASON_NONE);
    EXPECT(haltgate_permit_must_end(first, reasons[0]));
    EXPECT(!haltgate_permit_must_end(second, reasons[1]));

    char metrics[8192];
    EXPECT(haltgate_gate_metrics(gate, metrics, sizeof metrics) > 0);
    EXPECT(strstr(metrics, "haltgate_gate_refusals_total{reason=\"revoked\"} 1\n"));

    haltgate_permit_free(first);
    haltgate_permit_free(second);
    haltgate_gate_free(gate);
    EXPECT(atoi(ask("spent", stopped.text).text) == 0 && atoi(ask("spent", spared.text).text) == 5);
}

static void *wait_forever(void *permit) {
    haltgate_reason why;
    haltgate_permit_wait(permit, HALTGATE_FOREVER, &why);
    return (void *)haltgate_reason_name(why);
}

static void pause_holds_until_a_resume_or_a_close(void) {
    haltgate_gate *gate = connected();
    const reply key = ask("grant", "{}");
    haltgate_permit *resumed = admitted(gate, key.text), *closed = admitted(gate, key.text);

    ask("pause", key.text);
    EXPECT_REFUSED(haltgate_permit_spend(resumed, 1, &reason), PAUSED);
    EXPECT_REFUSED(haltgate_permit_wait(resumed, 10, &reason), PAUSED);
    EXPECT(haltgate_reason_is_held(reason) && !haltgate_reason_is_final(reason));
    EXPECT(!haltgate_permit_must_end(resumed, reason));

    pthread_t waiters[2];
    void *outcome;
    EXPECT(pthread_create(&waiters[0], NULL, wait_forever, resumed) == 0);
    EXPECT(pthread_create(&waiters[1], NULL, wait_forever, closed) == 0);
    haltgate_permit_close(closed);
    EXPECT(pthread_join(waiters[1], &outcome) == 0 && strcmp(outcome, "closed") == 0);
    ask("resume", key.text);
    EXPECT(pthread_join(waiters[0], &outcome) == 0 && strcmp(outcome, "none") == 0);

    haltgate_gate_free(gate);
    EXPECT_REFUSED(haltgate_permit_check(resumed, &reason), CLOSED);
    haltgate_permit_free(resumed);
    haltgate_permit_free(closed);
}

static void budget_is_spent_exactly(void) {
    haltgate_gate *gate = connected();
    const reply key = ask("grant", "{\"budget\": 25}");
    haltgate_permit *permit = admitted(gate, key.text);

    int allowed = 0;
    while (allowed <= 25 && haltgate_permit_wait(permit, TIMEOUT_MS, &reason))
        allowed += haltgate_permit_spend(permit, 1, &reason);

    EXPECT(allowed == 25 && reason == HALTGATE_REASON_EXHAUSTED);
    haltgate_permit_free(permit);
    haltgate_gate_free(gate);
    EXPECT(atoi(ask("spent", key.text).text) == 25);
}

static void ticket_carries_a_grant_to_another_gate(void) {
    haltgate_gate *front = connected(), *back = haltgate_gate_start(NULL, NULL);
    const reply key = ask("grant", "{\"models\": [\"m\"]}");
    EXPECT_REFUSED(haltgate_gate_admit(front, TEXT(key.text), TEXT("x"), &reason), OUT_OF_SCOPE);
    haltgate_permit *permit = haltgate_gate_admit_ignoring_scope(front, TEXT(key.text), NULL);
    char ticket[HALTGATE_TICKET_SIZE];
    const size_t length = haltgate_permit_ticket(permit, ticket, sizeof ticket);
    EXPECT(length > 0 && length == strlen(ticket));

    haltgate_permit *right = haltgate_gate_attach(back, ticket, length, TEXT("m"), NULL);
    haltgate_permit *wrong = haltgate_gate_attach(back, ticket, length, TEXT("x"), NULL);
    haltgate_permit *any = haltgate_gate_attach_ignoring_scope(back, ticket, length, NULL);
    EXPECT_ALLOWED(haltgate_permit_wait(right, TIMEOUT_MS, &reason));
    EXPECT_ALLOWED(haltgate_permit_wait(any, TIMEOUT_MS, &reason));
    EXPECT_REFUSED(haltgate_permit_wait(wrong, TIMEOUT_MS, &reason), OUT_OF_SCOPE);
    haltgate_permit *unrelated = admitted(front, ask("grant", "{}").text);
    EXPECT(haltgate_permit_tree(right) == haltgate_permit_tree(permit));
    EXPECT(haltgate_permit_tree(right) != haltgate_permit_tree(unrelated));
    haltgate_permit_free(unrelated);
    ask("revoke", key.text);
    EXPECT_REFUSED(haltgate_permit_check(right, &reason), REVOKED);

    haltgate_permit *permits[] = {permit, right, wrong, any};
    for (size_t i = 0; i < 4; i++) haltgate_permit_free(permits[i]);
    haltgate_gate_free(front);
    haltgate_gate_free(back);
}

static void stop_wakes_an_event_loop(void) {
    haltgate_gate *gate = connected();
    const reply key = ask("grant", "{}");
    haltgate_permit *permit = admitted(gate, key.text);
    haltgate_wakeups *wakeups = haltgate_gate_wakeups(gate, NULL);
    do haltgate_wakeups_clear(wakeups);
    while (readable(wakeups, 0));

    ask("revoke", key.text);

    EXPECT(readable(wakeups, TIMEOUT_MS));
    EXPECT_REFUSED(haltgate_permit_check(permit, &reason), REVOKED);
    haltgate_gate_close(gate);
    EXPECT(haltgate_gate_lease_remaining_ms(gate) == 0);
    haltgate_gate_free(gate);
    haltgate_wakeups_clear(wakeups);
    haltgate_wakeups_free(wakeups);
    haltgate_permit_free(permit);
}

static void outage_denies_until_the_control_plane_is_back(void) {
    haltgate_options options = test_options();
    options.outage_grace_ms = &(uint64_t){0};
    haltgate_gate *gate = haltgate_gate_connect(&options, NULL);
    const reply key = ask("grant", "{}");
    haltgate_permit *permit = admitted(gate, key.text);
    EXPECT(haltgate_gate_lease_remaining_ms(gate) > 0);
    EXPECT(haltgate_permit_grace_remaining_ms(permit) == HALTGATE_FOREVER);

    ask("kill", "");
    await_reason(gate, permit, HALTGATE_REASON_STALE);

    EXPECT(!haltgate_reason_is_final(reason) && !haltgate_reason_is_held(reason));
    EXPECT_REFUSED(haltgate_gate_admit(gate, TEXT(key.text), TEXT("m"), &reason), STALE);
    EXPECT(haltgate_permit_grace_remaining_ms(permit) == 0);
    EXPECT(haltgate_permit_must_end(permit, HALTGATE_REASON_STALE));
    char problem[1024];
    EXPECT(haltgate_gate_problem(gate, problem, sizeof problem) > 0);
    EXPECT(strstr(problem, "cannot reach the control plane"));

    ask("start", "");
    await_reason(gate, permit, HALTGATE_REASON_NONE);
    EXPECT(!haltgate_permit_must_end(permit, HALTGATE_REASON_STALE));
    haltgate_permit_free(permit);
    haltgate_gate_free(gate);
}

int main(int argc, char **argv) {
    EXPECT(haltgate_abi_version() == HALTGATE_ABI_VERSION);
    SCENARIO(revoke_stops_one_permit_and_spares_the_other);
    SCENARIO(pause_holds_until_a_resume_or_a_close);
    SCENARIO(budget_is_spent_exactly);
    SCENARIO(ticket_carries_a_grant_to_another_gate);
    SCENARIO(stop_wakes_an_event_loop);
    SCENARIO(outage_denies_until_the_control_plane_is_back);
    return 2;
}
