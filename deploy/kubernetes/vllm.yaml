apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: vllm
spec:
  serviceName: vllm
  replicas: 1
  selector:
    matchLabels:
      app: vllm
  template:
    metadata:
      labels:
        app: vllm
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # A Service named vllm would otherwise set VLLM_PORT, which vLLM takes for its own setting.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise every mount makes the crash bundles, which are mode 0600, group-readable.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: server
          image: vllm-with-probe
          command: [vllm, serve]
          args: [HuggingFaceTB/SmolLM2-135M-Instruct, --port=8000]
          workingDir: /home/vllm
          env:
            - name: BI100_PROFILE
              value: "1"
            - name: BI100_PROFILE_DIR
              value: /var/lib/vllm-probe
            - name: BI100_PROFILE_MAX_MB
              value: "1024"
            # The files and the metrics get every forward; the pod's log needs none.
            - name: BI100_PROFILE_LOG_EVERY
              value: "0"
            # The model and compile caches go under HOME.
            - name: HOME
              value: /home/vllm
            # The user is not in /etc/passwd, and torch asks for its name.
            - name: USER
              value: vllm
          ports:
            - name: http
              containerPort: 8000
          resources:
            # Without requests, the pod gets the least CPU and is evicted first. Raise them for a
            # larger model. There is no CPU limit, as throttling stalls every request's tokens.
            requests:
              cpu: "4"
              memory: 16Gi
            limits:
              nvidia.com/gpu: 1
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            # ptrace.yaml adds what py-spy needs to read the stack of a rank that keeps the GIL.
            capabilities:
              drop: [ALL]
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /health, port: http}
          # /health answers 200 while the engine hangs, and /health_generate does not. Use /health
          # before vLLM 0.35, which added it, and with sleep mode, as it fails during a sleep.
          # Five minutes leave time for the hang bundle, and for a kernel that compiles late.
          livenessProbe:
            httpGet: {path: /health_generate, port: http}
            periodSeconds: 30
            # vLLM itself waits 20 s for the engine.
            timeoutSeconds: 25
            failureThreshold: 10
          volumeMounts:
            - {name: probe, mountPath: /var/lib/vllm-probe}
            - {name: home, mountPath: /home/vllm}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
  # Claims for each replica. They outlive the container and the pod, and so do the crash bundles,
  # the downloaded model and the compile cache.
  volumeClaimTemplates:
    - metadata:
        name: probe
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 2Gi
    - metadata:
        name: home
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            # Room for the model's weights, and a few GB for the compile cache.
            storage: 20Gi
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector:
    app: vllm
  ports:
    - {name: http, port: 8000, targetPort: http}
