# For `promtool test rules`. Each alert must fire on its fault, and none on a healthy deployment.
rule_files: [../../deploy/alerts.yml]
evaluation_interval: 30s

tests:
  - name: healthy, with a brief pause, a restart, one lapse and gates lost long ago
    interval: 1m
    input_series:
      - { series: haltgate_store_up, values: 1x30 }
      - { series: haltgate_lease_seconds, values: 0.5x30 }
      - { series: etcd_mvcc_db_total_size_in_bytes, values: 70x30 }
      - { series: etcd_server_quota_backend_bytes, values: 100x30 }
      - { series: haltgate_fleet_paused, values: 0x20 1x10 }
      - { series: 'haltgate_gates{state="live"}', values: 4x30 }
      - { series: 'haltgate_gates{state="lost"}', values: 2x30 }
      - { series: 'haltgate_stop_gates_total{outcome="confirmed"}', values: 0+4x30 }
      - { series: 'haltgate_stop_gates_total{outcome="fenced"}', values: 3x25 0x4 }
      - { series: 'haltgate_stop_seconds_bucket{le="0.01"}', values: 0+1x30 }
      - { series: 'haltgate_stop_seconds_bucket{le="1"}', values: 0+1x30 }
      - { series: 'haltgate_stop_seconds_bucket{le="+Inf"}', values: 0+1x30 }
      - { series: haltgate_writes_waiting, values: 3x30 }
      - { series: haltgate_approval_longest_wait_seconds, values: 120x30 }
      - { series: 'haltgate_webhook_deliveries_total{outcome="failed"}', values: 0x25 1x4 }
      - { series: 'haltgate_webhook_deliveries_total{outcome="dropped"}', values: 0x30 }
      - { series: haltgate_webhook_backlog, values: 0x27 1x2 }
      - { series: haltgate_gate_lease_remaining_seconds, values: 0.4x30 }
      - { series: haltgate_gate_lapses_total, values: 0x25 1x4 }
      - { series: haltgate_gate_lag_seconds, values: 0.002x30 }
      - { series: 'haltgate_gate_refusals_total{reason="revoked"}', values: 0+9x30 }
      - { series: 'haltgate_gate_refusals_total{reason="internal"}', values: 0x30 }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 30m, exp_samples: [] }

  - name: nothing is scraped
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples: [{ labels: '{alertname="HaltgateControlPlaneDown"}', value: 1 }]

  - name: one replica of two has lost the store
    interval: 1m
    input_series:
      - { series: 'haltgate_store_up{instance="a"}', values: 1x5 }
      - { series: 'haltgate_store_up{instance="b"}', values: 0x5 }
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{ labels: '{alertname="HaltgateStoreUnreachable"}', value: 1 }]

  - name: every fault
    interval: 1m
    input_series:
      - { series: haltgate_store_up, values: 0x30 }
      - { series: haltgate_lease_seconds, values: 0.5x30 }
      - { series: etcd_mvcc_db_total_size_in_bytes, values: 80x30 }
      - { series: etcd_server_quota_backend_bytes, values: 100x30 }
      - { series: haltgate_fleet_paused, values: 1x30 }
      - { series: 'haltgate_gates{state="lost"}', values: 2x25 3x4 }
      - { series: 'haltgate_stop_gates_total{outcome="fenced"}', values: 0x25 1x4 }
      - { series: 'haltgate_stop_seconds_bucket{le="0.25"}', values: 0+1x30 }
      - { series: 'haltgate_stop_seconds_bucket{le="1"}', values: 0+2x30 }
      - { series: 'haltgate_stop_seconds_bucket{le="+Inf"}', values: 0+2x30 }
      - { series: haltgate_writes_waiting, values: 200x30 }
      - { series: haltgate_approval_longest_wait_seconds, values: 0+60x30 }
      - { series: 'haltgate_webhook_deliveries_total{outcome="dropped"}', values: 0x25 1x4 }
      - { series: haltgate_webhook_backlog, values: 1x30 }
      - { series: haltgate_gate_lease_remaining_seconds, values: 0x30 }
      - { series: haltgate_gate_lapses_total, values: 0+1x30 }
      - { series: haltgate_gate_lag_seconds, values: 0.3x30 }
      - { series: 'haltgate_gate_refusals_total{reason="internal"}', values: 0x25 1x4 }
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="HaltgateControlPlaneDown"}', value: 1 }
          - { labels: '{alertname="HaltgateStoreUnreachable"}', value: 1 }
          - { labels: '{alertname="HaltgateEtcdFilling"}', value: 1 }
          - { labels: '{alertname="HaltgateFleetPaused"}', value: 1 }
          - { labels: '{alertname="HaltgateGateLost"}', value: 1 }
          - { labels: '{alertname="HaltgateStopFenced"}', value: 1 }
          - { labels: '{alertname="HaltgateStopsSlow"}', value: 1 }
          - { labels: '{alertname="HaltgateWritesPilingUp"}', value: 1 }
          - { labels: '{alertname="HaltgateApprovalWaiting"}', value: 1 }
          - { labels: '{alertname="HaltgateWebhooksDropped"}', value: 1 }
          - { labels: '{alertname="HaltgateWebhooksBehind"}', value: 1 }
          - { labels: '{alertname="HaltgateGateStale"}', value: 1 }
          - { labels: '{alertname="HaltgateGateLapsing"}', value: 1 }
          - { labels: '{alertname="HaltgateGateLagging"}', value: 1 }
          - { labels: '{alertname="HaltgateGateFailing"}', value: 1 }
