# Prometheus alert rules. docs/metrics.md says what each one means.
#
# A counter of faults has no series until its first increment, which increase() cannot see, and a
# crashed server takes its series with it. So those rules also fire on a series that is new.
groups:
  - name: vllm-probe
    rules:
      # Warm-up, the first prefill and the first decode may compile kernels for minutes. They get
      # as long as the example manifest's startup probe allows.
      - alert: VllmForwardStuck
        expr: |
          vllm_probe_forward_in_flight_seconds > 1200
          or (
            vllm_probe_forward_in_flight_seconds > 60
            and sum without (phase, size) (
              vllm_probe_forward_seconds_count{phase!~"startup|dummy"}
            ) >= 2
          )
        labels:
          severity: critical
        annotations:
          summary: "A forward on {{ $labels.instance }}, TP rank {{ $labels.tp_rank }}, is stuck."
          description: "Run `vllm-probe explain` on the server's BI100_PROFILE_DIR."

      - alert: VllmEngineStuck
        expr: |
          vllm_probe_no_step_seconds > 60
          and on (job, instance, dp_rank) vllm_probe_inter_token_seconds_count > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has requests running, and no step has ended for a minute."
          description: "`vllm-probe top` says whether a process is suspended; `explain` has the stacks."

      # The share of requests' time that each cause cost. A nearly idle server has none.
      - record: vllm_probe:delay_share:rate5m
        expr: |
          rate(vllm_probe_delay_seconds_total[5m])
          / ignoring (cause) group_left () (rate(vllm_probe_request_seconds_total[5m]) > 0.05)

      # Written by scripts/write_causes.py, from vllm_probe/causes and formats/slo.py.
      # A burn rate is the share of requests that missed the targets of BI100_PROFILE_SLO, over the
      # 5% that may. The two windows of an alert are the SRE workbook's. Its rates
      # are for a far smaller budget, so these are lower.
      - record: vllm_probe:slo_burn_rate:1h
        expr: |
          round(
            sum without (dp_rank, cause) (increase(vllm_probe_slo_missed_total[1h]))
            / (sum without (dp_rank, cause) (increase(vllm_probe_slo_requests_total[1h])) > 0)
            / 0.05, 0.0001
          )

      - record: vllm_probe:slo_burn_rate:5m
        expr: |
          round(
            sum without (dp_rank, cause) (increase(vllm_probe_slo_missed_total[5m]))
            / (sum without (dp_rank, cause) (increase(vllm_probe_slo_requests_total[5m])) > 0)
            / 0.05, 0.0001
          )

      - record: vllm_probe:slo_burn_rate:6h
        expr: |
          round(
            sum without (dp_rank, cause) (increase(vllm_probe_slo_missed_total[6h]))
            / (sum without (dp_rank, cause) (increase(vllm_probe_slo_requests_total[6h])) > 0)
            / 0.05, 0.0001
          )

      - record: vllm_probe:slo_burn_rate:30m
        expr: |
          round(
            sum without (dp_rank, cause) (increase(vllm_probe_slo_missed_total[30m]))
            / (sum without (dp_rank, cause) (increase(vllm_probe_slo_requests_total[30m])) > 0)
            / 0.05, 0.0001
          )

      - alert: VllmTargetsFastBurn
        expr: |
          vllm_probe:slo_burn_rate:1h > 6
          and vllm_probe:slo_burn_rate:5m > 6
          and sum without (dp_rank, cause) (increase(vllm_probe_slo_missed_total[1h])) >= 20
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }}: over 30% of the requests miss the targets."
          description: >-
            {{ with printf "topk(1, sum by (cause) (increase(vllm_probe_slo_missed_total{job=%q,instance=%q}[5m])))" $labels.job $labels.instance | query }}The most frequent cause is `{{ (first .).Labels.cause }}`. {{ end }}`vllm-probe summary --since 5m` has the evidence, and
            `vllm-probe plan` the flags or the replicas that would meet the targets.

      - alert: VllmTargetsSlowBurn
        expr: |
          vllm_probe:slo_burn_rate:6h > 1
          and vllm_probe:slo_burn_rate:30m > 1
          and sum without (dp_rank, cause) (increase(vllm_probe_slo_missed_total[6h])) >= 20
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: over 5% of the requests miss the targets."
          description: >-
            {{ with printf "topk(1, sum by (cause) (increase(vllm_probe_slo_missed_total{job=%q,instance=%q}[30m])))" $labels.job $labels.instance | query }}The most frequent cause is `{{ (first .).Labels.cause }}`. {{ end }}`vllm-probe summary --since 30m` has the evidence, and
            `vllm-probe plan` the flags or the replicas that would meet the targets.

      # While a server meets its targets, no cause alerts by its share and no flag is advised.
      - record: vllm_probe:slo_met:5m
        expr: |
          sum without (dp_rank, cause) (increase(vllm_probe_slo_requests_total[5m])) >= 20
          and vllm_probe:slo_burn_rate:5m <= 1

      # The finding that `summary` and `top` put first.
      - record: vllm_probe:first_finding:5m
        expr: |
          topk without (cause) (1,
            vllm_probe:delay_share:rate5m{cause="api_server"} > 0.1
            or vllm_probe:delay_share:rate5m{cause="data_parallel"} > 0.1
            or vllm_probe:delay_share:rate5m{cause="encoder"} > 0.1
            or vllm_probe:delay_share:rate5m{cause="gap"} > 0.05
            or vllm_probe:delay_share:rate5m{cause="grammar"} > 0.1
            or vllm_probe:delay_share:rate5m{cause="host_contention"} > 0.15
            or vllm_probe:delay_share:rate5m{cause="kv_transfer"} > 0.1
            or vllm_probe:delay_share:rate5m{cause="lora"} > 0.1
            or vllm_probe:delay_share:rate5m{cause="preemption"} > 0.05
            or vllm_probe:delay_share:rate5m{cause="prefill_interference"} > 0.05
            or vllm_probe:delay_share:rate5m{cause="prefix_cache"} > 0.1
            or vllm_probe:delay_share:rate5m{cause="queueing"} > 0.1
            or vllm_probe:delay_share:rate5m{cause="sampling"} > 0.1
            or vllm_probe:delay_share:rate5m{cause="slow_forward"} > 0.05
            or vllm_probe:delay_share:rate5m{cause="speculation"} > 0.1
            or vllm_probe:delay_share:rate5m{cause="unexplained"} > 0.2
            or (vllm_probe:delay_share:rate5m > 0 and increase(vllm_probe_freezes_total[5m]) > 0)
          )

      - alert: VllmApiServerSlow
        expr: vllm_probe:delay_share:rate5m{cause="api_server"} > 0.1 unless on (job, instance) vllm_probe:slo_met:5m
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: Requests wait in the API server, and not in the engine."
          description: >-
            Raise --renderer-num-workers or --api-server-count, and refuse huge prompts.{{ with printf "vllm_probe_advice_info{job=%q,instance=%q,dp_rank=%q,cause=%q} unless on (job, instance) vllm_probe:slo_met:5m" $labels.job $labels.instance $labels.dp_rank $labels.cause | query }} The flag is {{ (first .).Labels.flag }}, untested.{{ end }} `vllm-probe summary --since 10m` has the evidence, and tests the change.

      - alert: VllmDataParallelWaits
        expr: vllm_probe:delay_share:rate5m{cause="data_parallel"} > 0.1 unless on (job, instance) vllm_probe:slo_met:5m
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: Engines wait for a data-parallel peer's larger batch."
          description: >-
            Cut prompts into shorter steps, and spread the load evenly.{{ with printf "vllm_probe_advice_info{job=%q,instance=%q,dp_rank=%q,cause=%q} unless on (job, instance) vllm_probe:slo_met:5m" $labels.job $labels.instance $labels.dp_rank $labels.cause | query }} The flag is {{ (first .).Labels.flag }}, untested.{{ end }} `vllm-probe summary --since 10m` has the evidence, and tests the change.

      - alert: VllmEncoderWaits
        expr: vllm_probe:delay_share:rate5m{cause="encoder"} > 0.1 unless on (job, instance) vllm_probe:slo_met:5m
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: Requests wait for images, video or audio to be encoded."
          description: >-
            Send smaller media, serve them apart, or raise the encoder's budget.{{ with printf "vllm_probe_advice_info{job=%q,instance=%q,dp_rank=%q,cause=%q} unless on (job, instance) vllm_probe:slo_met:5m" $labels.job $labels.instance $labels.dp_rank $labels.cause | query }} The flag is {{ (first .).Labels.flag }}, untested.{{ end }} `vllm-probe summary --since 10m` has the evidence, and tests the change.

      - alert: VllmEnginePauses
        expr: vllm_probe:delay_share:rate5m{cause="gap"} > 0.05 unless on (job, instance) vllm_probe:slo_met:5m
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: The engine paused while requests were running."
          description: >-
            Find what stopped the process.{{ with printf "vllm_probe_advice_info{job=%q,instance=%q,dp_rank=%q,cause=%q} unless on (job, instance) vllm_probe:slo_met:5m" $labels.job $labels.instance $labels.dp_rank $labels.cause | query }} The flag is {{ (first .).Labels.flag }}, untested.{{ end }} `vllm-probe summary --since 10m` has the evidence, and tests the change.

      - alert: VllmGrammarWaits
        expr: vllm_probe:delay_share:rate5m{cause="grammar"} > 0.1 unless on (job, instance) vllm_probe:slo_met:5m
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: Requests wait for structured output's grammars."
          description: >-
            Reuse and simplify schemas.{{ with printf "vllm_probe_advice_info{job=%q,instance=%q,dp_rank=%q,cause=%q} unless on (job, instance) vllm_probe:slo_met:5m" $labels.job $labels.instance $labels.dp_rank $labels.cause | query }} The flag is {{ (first .).Labels.flag }}, untested.{{ end }} `vllm-probe summary --since 10m` has the evidence, and tests the change.

      - alert: VllmHostContention
        expr: vllm_probe:delay_share:rate5m{cause="host_contention"} > 0.15 unless on (job, instance) vllm_probe:slo_met:5m
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: Tokens are slow because the server waits for a CPU."
          description: >-
            Raise the container's CPU limit, or move other work off the host.{{ with printf "vllm_probe_advice_info{job=%q,instance=%q,dp_rank=%q,cause=%q} unless on (job, instance) vllm_probe:slo_met:5m" $labels.job $labels.instance $labels.dp_rank $labels.cause | query }} The flag is {{ (first .).Labels.flag }}, untested.{{ end }} `vllm-probe summary --since 10m` has the evidence, and tests the change.

      - alert: VllmSlowKvTransfers
        expr: vllm_probe:delay_share:rate5m{cause="kv_transfer"} > 0.1 unless on (job, instance) vllm_probe:slo_met:5m
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: Requests wait for KV cache transfers."
          description: >-
            Check the link and the other side's capacity.{{ with printf "vllm_probe_advice_info{job=%q,instance=%q,dp_rank=%q,cause=%q} unless on (job, instance) vllm_probe:slo_met:5m" $labels.job $labels.instance $labels.dp_rank $labels.cause | query }} The flag is {{ (first .).Labels.flag }}, untested.{{ end }} `vllm-probe summary --since 10m` has the evidence, and tests the change.

      - alert: VllmLoraWaits
        expr: vllm_probe:delay_share:rate5m{cause="lora"} > 0.1 unless on (job, instance) vllm_probe:slo_met:5m
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: Requests wait for their LoRA adapters."
          description: >-
            Give the server a slot for each adapter in use.{{ with printf "vllm_probe_advice_info{job=%q,instance=%q,dp_rank=%q,cause=%q} unless on (job, instance) vllm_probe:slo_met:5m" $labels.job $labels.instance $labels.dp_rank $labels.cause | query }} The flag is {{ (first .).Labels.flag }}, untested.{{ end }} `vllm-probe summary --since 10m` has the evidence, and tests the change.

      - alert: VllmKvCacheTooSmall
        expr: vllm_probe:delay_share:rate5m{cause="preemption"} > 0.05 unless on (job, instance) vllm_probe:slo_met:5m
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: The KV cache is too small for this load, so requests wait or freeze."
          description: >-
            Change the flag that sets the size of this server's KV cache.{{ with printf "vllm_probe_advice_info{job=%q,instance=%q,dp_rank=%q,cause=%q} unless on (job, instance) vllm_probe:slo_met:5m" $labels.job $labels.instance $labels.dp_rank $labels.cause | query }} The flag is {{ (first .).Labels.flag }}, untested.{{ end }} `vllm-probe summary --since 10m` has the evidence, and tests the change.

      - alert: VllmPrefillInterference
        expr: vllm_probe:delay_share:rate5m{cause="prefill_interference"} > 0.05 unless on (job, instance) vllm_probe:slo_met:5m
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: New prompts hold up other requests' tokens."
          description: >-
            Cut prompts into shorter steps, if shorter steps are faster on this hardware.{{ with printf "vllm_probe_advice_info{job=%q,instance=%q,dp_rank=%q,cause=%q} unless on (job, instance) vllm_probe:slo_met:5m" $labels.job $labels.instance $labels.dp_rank $labels.cause | query }} The flag is {{ (first .).Labels.flag }}, untested.{{ end }} `vllm-probe summary --since 10m` has the evidence, and tests the change.

      - alert: VllmPrefixCacheMisses
        expr: vllm_probe:delay_share:rate5m{cause="prefix_cache"} > 0.1 unless on (job, instance) vllm_probe:slo_met:5m
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: Prompts miss the prefix cache, so the same text is computed again."
          description: >-
            Turn the cache on or enlarge it, or put the shared text first.{{ with printf "vllm_probe_advice_info{job=%q,instance=%q,dp_rank=%q,cause=%q} unless on (job, instance) vllm_probe:slo_met:5m" $labels.job $labels.instance $labels.dp_rank $labels.cause | query }} The flag is {{ (first .).Labels.flag }}, untested.{{ end }} `vllm-probe summary --since 10m` has the evidence, and tests the change.

      - alert: VllmQueueing
        expr: vllm_probe:delay_share:rate5m{cause="queueing"} > 0.1 unless on (job, instance) vllm_probe:slo_met:5m
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: Requests wait in the queue before they start."
          description: >-
            Raise the limit that kept them out.{{ with printf "vllm_probe_advice_info{job=%q,instance=%q,dp_rank=%q,cause=%q} unless on (job, instance) vllm_probe:slo_met:5m" $labels.job $labels.instance $labels.dp_rank $labels.cause | query }} The flag is {{ (first .).Labels.flag }}, untested.{{ end }} `vllm-probe summary --since 10m` has the evidence, and tests the change.

      - alert: VllmCostlySampling
        expr: vllm_probe:delay_share:rate5m{cause="sampling"} > 0.1 unless on (job, instance) vllm_probe:slo_met:5m
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: Some requests' sampling options slow the whole batch."
          description: >-
            Leave those options out, or serve those requests apart.{{ with printf "vllm_probe_advice_info{job=%q,instance=%q,dp_rank=%q,cause=%q} unless on (job, instance) vllm_probe:slo_met:5m" $labels.job $labels.instance $labels.dp_rank $labels.cause | query }} The flag is {{ (first .).Labels.flag }}, untested.{{ end }} `vllm-probe summary --since 10m` has the evidence, and tests the change.

      - alert: VllmSlowForwards
        expr: vllm_probe:delay_share:rate5m{cause="slow_forward"} > 0.05 unless on (job, instance) vllm_probe:slo_met:5m
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: Some forwards take far longer than others of their size."
          description: >-
            Warm the server up, or look at the stacks in `vllm-probe stalls`.{{ with printf "vllm_probe_advice_info{job=%q,instance=%q,dp_rank=%q,cause=%q} unless on (job, instance) vllm_probe:slo_met:5m" $labels.job $labels.instance $labels.dp_rank $labels.cause | query }} The flag is {{ (first .).Labels.flag }}, untested.{{ end }} `vllm-probe summary --since 10m` has the evidence, and tests the change.

      - alert: VllmDraftsDoNotPay
        expr: vllm_probe:delay_share:rate5m{cause="speculation"} > 0.1 unless on (job, instance) vllm_probe:slo_met:5m
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: Speculative decoding makes tokens slower."
          description: >-
            Draft fewer tokens, or none.{{ with printf "vllm_probe_advice_info{job=%q,instance=%q,dp_rank=%q,cause=%q} unless on (job, instance) vllm_probe:slo_met:5m" $labels.job $labels.instance $labels.dp_rank $labels.cause | query }} The flag is {{ (first .).Labels.flag }}, untested.{{ end }} `vllm-probe summary --since 10m` has the evidence, and tests the change.

      - alert: VllmUnexplainedDelay
        expr: vllm_probe:delay_share:rate5m{cause="unexplained"} > 0.2 unless on (job, instance) vllm_probe:slo_met:5m
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: Requests are slow, and the cause does not show."
          description: >-
            Look at those moments in the server's log, and take a `vllm-probe capture`.{{ with printf "vllm_probe_advice_info{job=%q,instance=%q,dp_rank=%q,cause=%q} unless on (job, instance) vllm_probe:slo_met:5m" $labels.job $labels.instance $labels.dp_rank $labels.cause | query }} The flag is {{ (first .).Labels.flag }}, untested.{{ end }} `vllm-probe summary --since 10m` has the evidence, and tests the change.

      - alert: VllmStreamFroze
        expr: vllm_probe:delay_share:rate5m > 0 and increase(vllm_probe_freezes_total[5m]) > 0
        for: 0m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: a stream stopped for over a second, because of `{{ $labels.cause }}`."
          description: >-
            It is over.{{ with printf "vllm_probe_advice_info{job=%q,instance=%q,dp_rank=%q,cause=%q} unless on (job, instance) vllm_probe:slo_met:5m" $labels.job $labels.instance $labels.dp_rank $labels.cause | query }} The flag is {{ (first .).Labels.flag }}, untested.{{ end }} `vllm-probe summary --since 10m` has the evidence, and tests the change.
      # End of what is written.

      - alert: VllmCrash
        expr: |
          increase(vllm_probe_crashes_total[15m]) > 0
          or (
            max_over_time(vllm_probe_crashes_total[15m]) > 0
            unless last_over_time(vllm_probe_crashes_total[5m] offset 15m)
          )
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} had a failure of kind {{ $labels.kind }}."
          description: "Run `vllm-probe explain` on the server's BI100_PROFILE_DIR."

      # A server that dies between two scrapes never shows its crash counter.
      - alert: VllmServerGone
        expr: |
          up == 0
          and on (job, instance) last_over_time(vllm_probe_forward_in_flight_seconds[15m])
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} was serving and has stopped answering."
          description: "Run `vllm-probe explain` on the server's BI100_PROFILE_DIR."

      # Collectives make all ranks finish together: the late one is the one that waits least.
      - record: vllm_probe:all_reduce_seconds:mean10m
        expr: |
          sum without (phase, region) (
            rate(vllm_probe_region_seconds_total{region="tp.all_reduce"}[10m])
          ) / (
            sum without (phase, region) (
              rate(vllm_probe_region_forwards_total{region="tp.all_reduce"}[10m])
            ) > 0
          )

      - record: vllm_probe:forward_seconds:mean10m
        expr: |
          sum without (phase, size) (
            rate(vllm_probe_forward_seconds_sum{phase=~"prefill|decode|mixed"}[10m])
          ) / (
            sum without (phase, size) (
              rate(vllm_probe_forward_seconds_count{phase=~"prefill|decode|mixed"}[10m])
            ) > 0
          )

      - alert: VllmLateRank
        expr: |
          (
            quantile without (tp_rank) (0.75, vllm_probe:all_reduce_seconds:mean10m)
            - ignoring (tp_rank) group_right () vllm_probe:all_reduce_seconds:mean10m
            > 0.0002
          ) / vllm_probe:forward_seconds:mean10m > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The other ranks of {{ $labels.instance }} wait for TP rank {{ $labels.tp_rank }}."
          description: "`vllm-probe summary` names the region in which it loses the time."

      # A busy GPU is often at its power cap, so that counts only if it is slower than its peers:
      # the server's other GPUs, except those that are mostly idle and so run at their top clock.
      - alert: VllmGpuThrottled
        expr: |
          avg_over_time(vllm_probe_gpu_throttled{reason!="power_cap"}[5m]) > 0.1
          or (
            avg_over_time(vllm_probe_gpu_throttled{reason="power_cap"}[5m]) > 0.1
            and ignoring (reason) (
              avg_over_time(vllm_probe_gpu_clock_hertz[5m])
              < ignoring (tp_rank, pp_rank, dp_rank, uuid) group_left ()
              0.9 * quantile without (tp_rank, pp_rank, dp_rank, uuid) (
                0.5,
                avg_over_time(vllm_probe_gpu_clock_hertz[5m])
                unless ignoring (uuid)
                sum without (phase, size) (rate(vllm_probe_forward_seconds_sum[5m])) < 0.5
              )
            )
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.uuid }} on {{ $labels.instance }} is throttled: {{ $labels.reason }}."
          description: "Check its cooling and power with `nvidia-smi -q -d PERFORMANCE`."

      # The server soon dies of this and takes the series with it, so the rule looks back.
      - alert: VllmGpuLost
        expr: max_over_time(vllm_probe_gpu_lost[15m]) == 1
        labels:
          severity: critical
        annotations:
          summary: "The driver on {{ $labels.instance }} has lost {{ $labels.uuid }}."
          description: "Drain the node, and look for Xid errors in its `dmesg`."

      - alert: VllmGpuEccErrors
        expr: vllm_probe_gpu_ecc_errors_total{kind="uncorrected"} > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.uuid }} on {{ $labels.instance }} has uncorrected ECC errors."
          description: "Drain the node, and look at `nvidia-smi -q -d ECC`."

      - alert: VllmPoorAllReduce
        expr: max without (tp_rank) (vllm_probe_all_reduce_status{status="MAJOR"}) == 1
        labels:
          severity: warning
        annotations:
          summary: "The start-up all-reduce check on {{ $labels.instance }} was graded MAJOR."
          description: "The server's log and all-reduce-*.json give the likely causes."

      - alert: VllmEventLoopStalls
        expr: |
          increase(vllm_probe_stall_seconds_total{kind="event_loop"}[5m]) > 3
          or (
            vllm_probe_stall_seconds_total{kind="event_loop"} > 3
            unless last_over_time(vllm_probe_stall_seconds_total[5m] offset 5m)
          )
          or ignoring (cause, kind, role) increase(vllm_probe_freezes_total{cause="stalls"}[5m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The event loop of {{ $labels.instance }} was held for 1 s at once, or 3 s in 5 minutes."
          description: "`vllm-probe stalls` names the lines that held it."

      - alert: VllmGcPauses
        expr: |
          increase(vllm_probe_stall_seconds_total{kind="gc"}[5m]) > 3
          or (
            vllm_probe_stall_seconds_total{kind="gc"} > 3
            unless last_over_time(vllm_probe_stall_seconds_total[5m] offset 5m)
          )
        # Longer than a series counts as new, so that start-up's collections do not fire it.
        for: 6m
        labels:
          severity: warning
        annotations:
          summary: "Garbage collection keeps pausing the {{ $labels.role }} of {{ $labels.instance }}."
          description: "`vllm-probe stalls` lists the pauses."

      - alert: VllmProbeDroppingData
        expr: |
          increase(vllm_probe_dropped_total[15m]) > 0
          or (
            vllm_probe_dropped_total > 0
            unless last_over_time(vllm_probe_dropped_total[5m] offset 15m)
          )
        labels:
          severity: info
        annotations:
          summary: "The probe on {{ $labels.instance }} is dropping {{ $labels.what }}."
          description: "Serving is not affected. Look for a full disk or a blocked log."

      - alert: VllmProbeNotRecording
        expr: vllm_probe_not_recording == 1
        labels:
          severity: info
        annotations:
          summary: "The probe on {{ $labels.instance }} is missing data: {{ $labels.reason }}."
          description: "Serving is not affected. `vllm-probe summary` says what is lost, and why."

      - alert: VllmProbeFault
        expr: |
          increase(vllm_probe_errors_total[15m]) > 0
          or (
            vllm_probe_errors_total > 0
            unless last_over_time(vllm_probe_errors_total[5m] offset 15m)
          )
        labels:
          severity: info
        annotations:
          summary: "The probe on {{ $labels.instance }} had a fault in {{ $labels.feature }}."
          description: "Serving is not affected. The server's log has the traceback."
