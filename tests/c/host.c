// The gate is a guest in a process whose signals and forks are not its own.

#include "fixture.h"

#include <netinet/in.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

// The gate's connection, which is this process's only one.
static int link_socket(void) {
    for (int fd = 3; fd < 64; fd++) {
        struct sockaddr_in peer;
        socklen_t size = sizeof peer;
        if (getpeername(fd, (struct sockaddr *)&peer, &size) == 0 && peer.sin_family == AF_INET)
            return fd;
    }
    return -1;
}

static void outage_raises_no_sigpipe(void) {
    signal(SIGPIPE, SIG_DFL);
    haltgate_gate *gate = connected();
    haltgate_permit *permit = admitted(gate, ask("grant", "{}").text);

    // A dead peer breaks the pipe only if the gate writes before it reads. This makes sure that it
    // does: the frozen control plane sends nothing, and the next heartbeat meets EPIPE.
    ask("freeze", "");
    EXPECT(shutdown(link_socket(), SHUT_WR) == 0);
    await_reason(gate, permit, HALTGATE_REASON_STALE);

    for (int round = 0; round < 3; round++) {
        ask("kill", "");
        ask("start", "");
        EXPECT_ALLOWED(haltgate_permit_wait(permit, TIMEOUT_MS, &reason));
    }
    ask("kill", "");
    haltgate_permit_free(permit);
    haltgate_gate_free(gate);
    EXPECT(signal(SIGPIPE, SIG_DFL) == SIG_DFL);
}

static void hosts_signals_stay_with_the_host(void) {
    haltgate_gate *gate = connected();
    sigset_t term, before;
    sigemptyset(&term);
    sigaddset(&term, SIGTERM);
    EXPECT(pthread_sigmask(SIG_BLOCK, &term, &before) == 0);
    EXPECT(!sigismember(&before, SIGTERM) && !sigismember(&before, SIGPIPE));

    // If a thread of the gate's took this, the process would end.
    EXPECT(kill(getpid(), SIGTERM) == 0);
    int taken;
    EXPECT(sigwait(&term, &taken) == 0 && taken == SIGTERM);
    haltgate_gate_free(gate);
}

static void forked_child_denies_and_connects_again(void) {
    haltgate_gate *gate = connected();
    const reply key = ask("grant", "{}");
    haltgate_permit *permit = admitted(gate, key.text);

    const pid_t child = fork();
    if (child == 0) {
        EXPECT_REFUSED(haltgate_permit_check(permit, &reason), FORKED);
        haltgate_permit_free(permit);
        haltgate_gate_free(gate);
        gate = connected();
        EXPECT_ALLOWED(haltgate_permit_check(admitted(gate, key.text), &reason));
        haltgate_gate_free(gate);
        _exit(0);
    }

    int status;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
    EXPECT_ALLOWED(haltgate_permit_check(permit, &reason));
    haltgate_permit_free(permit);
    haltgate_gate_free(gate);
}

int main(int argc, char **argv) {
    SCENARIO(outage_raises_no_sigpipe);
    SCENARIO(hosts_signals_stay_with_the_host);
    SCENARIO(forked_child_denies_and_connects_again);
    return 2;
}
