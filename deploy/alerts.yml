# Prometheus alert rules for Haltgate. docs/fleet/monitoring.md describes the metrics.
groups:
  - name: haltgate-control-plane
    rules:
      - alert: HaltgateControlPlaneDown
        expr: absent(haltgate_store_up == 1)
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: No control plane that can reach its store is being scraped.
          description: Without one, every gate denies after one lease. Start it, or mend its store.

      - alert: HaltgateStoreUnreachable
        expr: haltgate_store_up == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot reach its store."
          description: It grants no leases and takes no writes. Its log says why.

      # From etcd's own metrics, since from 3.5.28 only its root may ask it.
      - alert: HaltgateEtcdFilling
        expr: etcd_mvcc_db_total_size_in_bytes / etcd_server_quota_backend_bytes > 0.75
        labels: { severity: warning }
        annotations:
          summary: "etcd at {{ $labels.instance }} has used three quarters of its quota."
          description: A full etcd refuses writes, and gates then deny. Defragment it, or raise its quota.

      - alert: HaltgateFleetPaused
        expr: max(haltgate_fleet_paused) == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The whole fleet is paused.
          description: "`haltgate audit` says by whom, and `haltgate resume --all` ends it."

      - alert: HaltgateGateLost
        expr: max(haltgate_gates{state="lost"}) > max(min_over_time(haltgate_gates{state="lost"}[10m]))
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: A gate has gone without closing.
          description: Its engine has died or is cut off. `haltgate gates` names it.

      - alert: HaltgateStopFenced
        expr: sum(increase(haltgate_stop_gates_total{outcome="fenced"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: A stop had to wait out a gate's lease.
          description: The stop holds, but that gate never confirmed it. The receipt names the gate.

      - alert: HaltgateStopsSlow
        expr: >
          histogram_quantile(0.9, sum by (le) (rate(haltgate_stop_seconds_bucket[10m])))
          > scalar(max(haltgate_lease_seconds)) / 2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One stop in ten takes more than half a lease.
          description: Look for a slow store, or for gates that lag.

      - alert: HaltgateWritesPilingUp
        expr: haltgate_writes_waiting > 100
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Writes that wait at {{ $labels.instance }}: {{ $value }}."
          description: Look for gates that lag or have gone silent.

      - alert: HaltgateApprovalWaiting
        expr: max(haltgate_approval_longest_wait_seconds) > 900
        labels: { severity: warning }
        annotations:
          summary: An approval has waited for more than 15 minutes.
          description: Its agent is waiting too. Decide it in the console.

      - alert: HaltgateWebhooksDropped
        expr: sum(increase(haltgate_webhook_deliveries_total{outcome="dropped"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: A webhook was dropped.
          description: Approvers may not have heard of a request. Look at the queue in the console.

      - alert: HaltgateWebhooksBehind
        expr: haltgate_webhook_backlog > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has had webhooks waiting for 10 minutes."
          description: A receiver is down or slow.

  - name: haltgate-gates
    rules:
      - alert: HaltgateGateStale
        expr: haltgate_gate_lease_remaining_seconds == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "A gate at {{ $labels.instance }} has no lease, and denies everything."
          description: Run `haltgate doctor` with that engine's environment.

      - alert: HaltgateGateLapsing
        expr: increase(haltgate_gate_lapses_total[10m]) > 2
        labels: { severity: warning }
        annotations:
          summary: "A gate at {{ $labels.instance }} keeps losing its lease."
          description: Its streams stall each time. Mend the network, or lengthen the lease.

      - alert: HaltgateGateLagging
        expr: haltgate_gate_lag_seconds > scalar(max(haltgate_lease_seconds)) / 2
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Heartbeats at {{ $labels.instance }} take more than half a lease."
          description: At four fifths of a lease, the gate begins to lapse.

      - alert: HaltgateGateFailing
        expr: increase(haltgate_gate_refusals_total{reason=~"internal|forked"}[10m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "A gate at {{ $labels.instance }} refuses requests as {{ $labels.reason }}."
          description: Its link has failed, or it was inherited through a fork. Restart the engine.
