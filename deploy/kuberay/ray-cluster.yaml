# One vLLM engine on two pods of 8 GPUs each. It needs KubeRay 1.1 or later, and an image that has
# vLLM, Ray and the probe:
#   docker build -f deploy/kubernetes/Dockerfile --build-arg EXTRA='ray[default]' -t vllm-with-probe .
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: vllm
  annotations:
    # KubeRay then runs the commands below as they are, and gives its own in a variable.
    ray.io/overwrite-container-cmd: "true"
spec:
  headGroupSpec:
    rayStartParams: {}
    template:
      metadata:
        annotations:
          prometheus.io/scrape: "true"
          prometheus.io/port: "8000"
      spec:
        enableServiceLinks: false
        containers:
          - name: ray
            image: vllm-with-probe
            command: [bash, -c]
            # If Ray is not yet running, vLLM would start a cluster of its own.
            args:
              - |
                ulimit -n 65536
                eval "$KUBERAY_GEN_RAY_START_CMD" &
                until ray status >/dev/null 2>&1; do sleep 2; done
                exec vllm serve "$MODEL" --port 8000 --distributed-executor-backend ray \
                  --tensor-parallel-size 8 --pipeline-parallel-size 2
            # The probe's settings are needed only here. They reach the workers in the other pod.
            env:
              - {name: MODEL, value: Qwen/Qwen3-32B}
              - {name: BI100_PROFILE, value: "1"}
              - {name: BI100_PROFILE_DIR, value: /var/lib/vllm-probe}
              - {name: BI100_PROFILE_LOG_EVERY, value: "0"}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: http, containerPort: 8000}
            resources: &gpus
              requests: {cpu: "16", memory: 128Gi}
              limits: {nvidia.com/gpu: 8}
            # KubeRay's own probes run wget, which vLLM's image may lack. These do not wait for
            # vLLM, which cannot start until the other pod has joined. If it ends, so does the pod.
            readinessProbe:
              tcpSocket: {port: 6379}
            livenessProbe: &raylet
              httpGet: {path: /api/local_raylet_healthz, port: 52365}
              periodSeconds: 10
              timeoutSeconds: 5
              failureThreshold: 60
            volumeMounts: &mounts
              - {name: probe, mountPath: /var/lib/vllm-probe}
              - {name: shm, mountPath: /dev/shm}
        volumes: &volumes
          - {name: probe, persistentVolumeClaim: {claimName: vllm-probe}}
          - {name: shm, emptyDir: {medium: Memory}}
  workerGroupSpecs:
    - groupName: gpus
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams: {}
      template:
        metadata:
          annotations:
            prometheus.io/scrape: "true"
            prometheus.io/port: "9400"
        spec:
          enableServiceLinks: false
          containers:
            - name: ray
              image: vllm-with-probe
              command: [bash, -c]
              args: ['ulimit -n 65536; eval "$KUBERAY_GEN_RAY_START_CMD"']
              resources: *gpus
              readinessProbe:
                httpGet: {path: /api/local_raylet_healthz, port: 52365}
                timeoutSeconds: 5
              livenessProbe: *raylet
              volumeMounts: *mounts
            # vLLM's /metrics has only the head's ranks. This serves those of this pod.
            - name: probe-metrics
              image: vllm-with-probe
              command: [vllm-probe, serve-metrics, /var/lib/vllm-probe, --port=9400, --host=0.0.0.0]
              ports:
                - {name: probe-metrics, containerPort: 9400}
              resources:
                requests: {cpu: 100m, memory: 256Mi}
              volumeMounts: *mounts
          volumes: *volumes
---
# KubeRay replaces a pod that fails, and an emptyDir would take the crash bundles with it. The pods
# share this claim, so set storageClassName if the default class has no ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: vllm-probe
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 4Gi
