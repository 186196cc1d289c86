# Prometheus rules that set each replica against its peers. docs/compare.md explains them.
#
# Peers are the engines of one job and model_name. Give unlike cards or parallel layouts a job each.
groups:
  - name: vllm-probe-fleet
    rules:
      # Decode forwards a second, for each shape that a replica ran at least 30 times. A shape is a
      # band of tokens, and one of the requests' mean context.
      - record: vllm_probe:decode_shape_forwards:rate10m
        expr: |
          sum by (job, model_name, instance, dp_rank, tokens, context) (
            rate(vllm_probe_decode_shape_forwards_total[10m])
          ) >= 0.05

      - record: vllm_probe:decode_shape_seconds:mean10m
        expr: |
          sum by (job, model_name, instance, dp_rank, tokens, context) (
            rate(vllm_probe_decode_shape_seconds_total[10m])
          ) / vllm_probe:decode_shape_forwards:rate10m

      # The tokens of context that such a forward reads, over all of its requests.
      - record: vllm_probe:decode_shape_context:mean10m
        expr: |
          sum by (job, model_name, instance, dp_rank, tokens, context) (
            rate(vllm_probe_decode_shape_context_total[10m])
          ) / vllm_probe:decode_shape_forwards:rate10m

      # The next two fit the price of a token of context, by least squares. Each replica's shapes
      # are set only against its own with as many tokens, so a slow replica hardly moves it.
      - record: vllm_probe:decode_shape_context:above_own_mean10m
        expr: |
          vllm_probe:decode_shape_context:mean10m - ignoring (context) group_left () (
            sum without (context) (
              vllm_probe:decode_shape_forwards:rate10m * vllm_probe:decode_shape_context:mean10m
            ) / sum without (context) (vllm_probe:decode_shape_forwards:rate10m)
          )
          and ignoring (context) count without (context) (vllm_probe:decode_shape_context:mean10m) > 1

      - record: vllm_probe:decode_context_seconds:price10m
        expr: |
          sum by (job, model_name) (
            vllm_probe:decode_shape_forwards:rate10m * vllm_probe:decode_shape_seconds:mean10m
            * vllm_probe:decode_shape_context:above_own_mean10m
          )
          / sum by (job, model_name) (
            vllm_probe:decode_shape_forwards:rate10m
            * vllm_probe:decode_shape_context:above_own_mean10m ^ 2
          ) > 0

      - record: vllm_probe:decode_shape_context:above_fleet_median10m
        expr: |
          vllm_probe:decode_shape_context:mean10m - ignoring (instance, dp_rank) group_left ()
          quantile without (instance, dp_rank) (0.5, vllm_probe:decode_shape_context:mean10m)

      # What a shape would take with the median replica's context. Without a price, a shape counts
      # only if its context is within 3% of that.
      - record: vllm_probe:decode_shape_seconds:same_context10m
        expr: |
          vllm_probe:decode_shape_seconds:mean10m - (
            vllm_probe:decode_shape_context:above_fleet_median10m
            * on (job, model_name) group_left () vllm_probe:decode_context_seconds:price10m
          )
          or vllm_probe:decode_shape_seconds:mean10m
          and abs(vllm_probe:decode_shape_context:above_fleet_median10m)
            <= 0.03 * vllm_probe:decode_shape_context:mean10m

      # A shape's usual time is the median among the replicas that ran it.
      - record: vllm_probe:decode_shape_seconds:fleet_median10m
        expr: |
          quantile without (instance, dp_rank) (0.5, vllm_probe:decode_shape_seconds:same_context10m)
          and count without (instance, dp_rank) (vllm_probe:decode_shape_seconds:same_context10m) >= 2

      # A replica's time in those shapes, against what its own forwards would usually take.
      # 0.1 is 10% slower. More traffic, more prefill or longer contexts do not move it.
      - record: vllm_probe:like_shaped_slowdown:ratio10m
        expr: |
          sum without (tokens, context) (
            vllm_probe:decode_shape_forwards:rate10m * vllm_probe:decode_shape_seconds:same_context10m
            and ignoring (instance, dp_rank) vllm_probe:decode_shape_seconds:fleet_median10m
          )
          / sum without (tokens, context) (
            (vllm_probe:decode_shape_forwards:rate10m and vllm_probe:decode_shape_seconds:same_context10m)
            * ignoring (instance, dp_rank) group_left ()
            vllm_probe:decode_shape_seconds:fleet_median10m
          ) - 1

      # Of two replicas, either could be the odd one.
      - alert: VllmReplicaOutlier
        expr: |
          vllm_probe:like_shaped_slowdown:ratio10m > 0.08
          and ignoring (instance, dp_rank)
          count without (instance, dp_rank) (vllm_probe:like_shaped_slowdown:ratio10m) >= 3
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is {{ $value | humanizePercentage }} slower than its peers on batches of the same size."
          description: "Run `vllm-probe fleet` on the replicas' directories for the cause."
