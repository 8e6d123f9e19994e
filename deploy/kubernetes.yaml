# Replicas of halfbyte behind vllm-router. This has not run on a cluster: see docs/replicas.md.

apiVersion: apps/v1
kind: Deployment
metadata:
  name: halfbyte
spec:
  replicas: 2
  selector:
    matchLabels: { app: halfbyte }
  strategy:
    # A surge would wait for ever on a cluster with no spare GPU.
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  # Gives the router time to find a new replica before the next one goes.
  minReadySeconds: 10
  # As long as the startup probe waits.
  progressDeadlineSeconds: 1800
  template:
    metadata:
      labels: { app: halfbyte }
    spec:
      # preStop, then --drain-timeout, and 5 s to spare.
      terminationGracePeriodSeconds: 130
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000 }
      containers:
        - name: halfbyte
          image: registry.example/halfbyte:0.1.0
          args:
            - Qwen/Qwen2.5-0.5B-Instruct-AWQ
            - --model-name=qwen
            # So that a pod that cannot use its GPU fails, and does not serve from the CPU.
            - --backend=cuda
            - --drain-timeout=120
          env:
            - name: HALFBYTE_API_KEYS
              valueFrom:
                secretKeyRef: { name: halfbyte, key: api-keys }
          ports:
            - { name: http, containerPort: 23333 }
          resources:
            requests: { cpu: "2", memory: 4Gi }
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: models, mountPath: /models }
          # /health is a 503 until the model has been downloaded and loaded.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          # A server whose engine fails exits by itself. This is for one that has stopped answering.
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # SIGTERM closes the port, so it waits until the router has dropped this pod.
            preStop:
              exec: { command: [sleep, "5"] }
      volumes:
        - name: models
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: halfbyte
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: halfbyte }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: halfbyte-router
spec:
  # Each router remembers only the prefixes that it has routed itself.
  replicas: 1
  selector:
    matchLabels: { app: halfbyte-router }
  template:
    metadata:
      labels: { app: halfbyte-router }
    spec:
      terminationGracePeriodSeconds: 130
      serviceAccountName: halfbyte-router
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, runAsUser: 1000 }
      containers:
        - name: router
          image: registry.example/vllm-router:0.1.17
          args:
            - --host=0.0.0.0
            - --port=30000
            - --prometheus-host=0.0.0.0
            - --prometheus-port=29000
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=23333
            - --selector=app=halfbyte
            # tests/server/test_router.py runs the router with the flags from here on.
            - --policy=cache_aware
            # Below the 5 attempts that a request gets, which all go to the same replica until its circuit opens.
            - --cb-failure-threshold=2
            - --cb-timeout-duration-secs=10
            - --health-check-interval-secs=5
            - --worker-startup-check-interval=1
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: { fieldPath: metadata.namespace }
          ports:
            - { name: http, containerPort: 30000 }
            - { name: metrics, containerPort: 29000 }
          resources:
            requests: { cpu: "1", memory: 1Gi }
          # Not /health, which fails while any one replica is down.
          startupProbe:
            httpGet: { path: /liveness, port: http }
            periodSeconds: 2
            failureThreshold: 30
          readinessProbe:
            httpGet: { path: /readiness, port: http }
            periodSeconds: 5
          livenessProbe:
            httpGet: { path: /liveness, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] }
---
apiVersion: v1
kind: Service
metadata:
  name: halfbyte
spec:
  selector: { app: halfbyte-router }
  ports:
    - { name: http, port: 80, targetPort: http }
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: halfbyte-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: halfbyte-router
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: halfbyte-router
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: halfbyte-router }
subjects:
  - { kind: ServiceAccount, name: halfbyte-router }
