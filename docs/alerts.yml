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

      - alert: HeadraceHandlerBlocked
        expr: max by (job, handler_name) (headrace_handler_blocked) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.handler_name }} is stalled, or cannot reach its broker"

  # For a job queue, handler_name is the queue's name. The label `job` is Prometheus's own.
  - name: headrace-jobs
    rules:
      - alert: HeadraceJobFailed
        expr: |
          sum by (job, handler_name) (
            increase(headrace_jobs_ended_total{state="failed"}[15m]) > 0
            or
            (headrace_jobs_ended_total{state="failed"} > 0 unless headrace_jobs_ended_total offset 15m)
          )
        labels:
          severity: warning
        annotations:
          summary: "A job of {{ $labels.handler_name }} failed for good: see `headrace jobs list`"

      - alert: HeadraceManyJobsFailing
        expr: |
          sum by (job, handler_name) (rate(headrace_jobs_ended_total{state="failed"}[10m]))
          /
          sum by (job, handler_name) (rate(headrace_jobs_ended_total{state=~"done|failed"}[10m]))
          > 0.1
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of the jobs of {{ $labels.handler_name }} fail"

      - alert: HeadraceManyJobRetries
        expr: |
          sum by (job, handler_name) (rate(headrace_job_retries_total[10m]))
          /
          sum by (job, handler_name) (rate(headrace_job_wait_seconds_count[10m]))
          > 0.5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The jobs of {{ $labels.handler_name }} are being retried often"

      - alert: HeadraceJobsWaiting
        expr: max by (job, handler_name) (headrace_jobs_oldest_wait_seconds) > 600
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A job of {{ $labels.handler_name }} has waited for {{ $value | humanizeDuration }}"
