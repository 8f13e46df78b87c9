# Prometheus alert rules for the Prometheus plugin. List this file under `rule_files`.
groups:
  - name: headrace
    rules:
      # Every replica reports its whole group's queue, hence max and not sum.
      - alert: HeadraceQueueGrowing
        expr: |
          max by (job, handler_name) (headrace_queue_length) > 100
          and
          max by (job, handler_name) (deriv(headrace_queue_length[10m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.handler_name }} is falling behind: {{ $value }} messages wait"

      # The second half catches a message that was poisoned before a new process's first scrape.
      - alert: HeadraceMessagePoisoned
        expr: |
          sum by (job, handler_name) (
            increase(headrace_messages_poisoned_total[15m]) > 0
            or
            (headrace_messages_poisoned_total > 0 unless headrace_messages_poisoned_total offset 15m)
          )
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.handler_name }} moved a message to its poison topic"
