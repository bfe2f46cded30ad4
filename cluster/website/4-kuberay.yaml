# Written by `rayconcile manifests`.
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: websites-config
  namespace: websites
  labels:
    rayconcile.io/operator: websites
data:
  config.yaml: |
    # yaml-language-server: $schema=rayconcile.schema.json
    #
    #   rayconcile run examples/website/operator.py --config configs/website-in-cluster.yaml
    #
    # Settings for a pod: logs are JSON, and the API server's load is bounded.
    settings:
      logFormat: json
      apiRateLimit: 200
      leaseDuration: 30s
      renewDeadline: 20s
      retryPeriod: 4s

    spec:
      crds:
        website:
          concurrency: 32
          timeout: 2m
---
apiVersion: v1
kind: Service
metadata:
  name: websites-metrics
  namespace: websites
  labels:
    rayconcile.io/operator: websites
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    rayconcile.io/operator: websites
    rayconcile.io/role: driver
  ports:
  - name: metrics
    port: 8080
    targetPort: operator
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: websites-ray
  namespace: websites
  labels:
    rayconcile.io/operator: websites
spec:
  minAvailable: 1
  selector:
    matchLabels:
      rayconcile.io/operator: websites
      rayconcile.io/role: driver
      rayconcile.io/runtime: ray
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: websites-ray-0
  namespace: websites
  labels:
    rayconcile.io/operator: websites
spec:
  podSelector:
    matchLabels:
      rayconcile.io/replica: websites-ray-0
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          rayconcile.io/replica: websites-ray-0
  - ports:
    - protocol: TCP
      port: operator
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: websites-ray-0
  namespace: websites
  labels:
    rayconcile.io/operator: websites
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token
  headGroupSpec:
    rayStartParams: {}
    template:
      metadata:
        labels:
          rayconcile.io/operator: websites
          rayconcile.io/role: driver
          rayconcile.io/runtime: ray
          rayconcile.io/replica: websites-ray-0
        annotations:
          rayconcile.io/config: "2a301d37b4ccbb77"
          ray.io/overwrite-container-cmd: 'true'
      spec:
        serviceAccountName: websites
        enableServiceLinks: false
        terminationGracePeriodSeconds: 85
        securityContext:
          runAsNonRoot: true
          seccompProfile:
            type: RuntimeDefault
        containers:
        - name: operator
          image: websites:dev
          env:
          - name: RAY_USAGE_STATS_ENABLED
            value: "0"
          - name: RAY_worker_niceness
            value: "0"
          - name: RAYCONCILE_FENCE
            value: server
          - name: RAYCONCILE_RUNTIME
            value: ray
          - name: RAYCONCILE_HTTP_HOST
            value: '::'
          - name: RAYCONCILE_LEASE_NAMESPACE
            value: websites
          resources:
            requests:
              cpu: "250m"
              memory: "1Gi"
            limits:
              memory: "4Gi"
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
          command:
          - sh
          - "-c"
          - ulimit -n 65536 2>/dev/null; (cd / && ray start --head --port=6379 --num-cpus=0 --metrics-export-port=8090 --include-dashboard=false --dashboard-host=127.0.0.1 --no-monitor >/dev/null) && exec "$@"
          - sh
          - rayconcile
          - run
          - /app
          - "--config"
          - /etc/rayconcile/config.yaml
          - "--ray-address=127.0.0.1:6379"
          workingDir: /app
          ports:
          - name: operator
            containerPort: 8080
          - name: gcs-server
            containerPort: 6379
          - name: metrics
            containerPort: 8090
          startupProbe:
            httpGet:
              path: /healthz
              port: 8080
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 150
          livenessProbe:
            httpGet:
              path: /healthz
              port: 8080
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /readyz
              port: 8080
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 3
          volumeMounts:
          - name: config
            mountPath: /etc/rayconcile
            readOnly: true
        affinity:
          podAntiAffinity:
            preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    rayconcile.io/operator: websites
                    rayconcile.io/role: driver
        volumes:
        - name: config
          configMap:
            name: websites-config
        shareProcessNamespace: true
  workerGroupSpecs:
  - groupName: workers
    replicas: 2
    minReplicas: 2
    maxReplicas: 2
    rayStartParams: {}
    template:
      metadata:
        labels:
          rayconcile.io/operator: websites
          rayconcile.io/replica: websites-ray-0
      spec:
        serviceAccountName: websites
        enableServiceLinks: false
        terminationGracePeriodSeconds: 85
        securityContext:
          runAsNonRoot: true
          seccompProfile:
            type: RuntimeDefault
        containers:
        - name: ray-worker
          image: websites:dev
          env:
          - name: RAY_USAGE_STATS_ENABLED
            value: "0"
          - name: RAY_worker_niceness
            value: "0"
          - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
            value: "75"
          resources:
            requests:
              cpu: "100m"
              memory: "768Mi"
            limits:
              cpu: "2"
              memory: "2048Mi"
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
          readinessProbe:
            httpGet:
              path: /api/healthz
              port: 52365
            timeoutSeconds: 10
            periodSeconds: 5
          livenessProbe:
            httpGet:
              path: /api/healthz
              port: 52365
            timeoutSeconds: 10
            initialDelaySeconds: 30
            failureThreshold: 6
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: websites-ray-1
  namespace: websites
  labels:
    rayconcile.io/operator: websites
spec:
  podSelector:
    matchLabels:
      rayconcile.io/replica: websites-ray-1
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          rayconcile.io/replica: websites-ray-1
  - ports:
    - protocol: TCP
      port: operator
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: websites-ray-1
  namespace: websites
  labels:
    rayconcile.io/operator: websites
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token
  headGroupSpec:
    rayStartParams: {}
    template:
      metadata:
        labels:
          rayconcile.io/operator: websites
          rayconcile.io/role: driver
          rayconcile.io/runtime: ray
          rayconcile.io/replica: websites-ray-1
        annotations:
          rayconcile.io/config: "2a301d37b4ccbb77"
          ray.io/overwrite-container-cmd: 'true'
      spec:
        serviceAccountName: websites
        enableServiceLinks: false
        terminationGracePeriodSeconds: 85
        securityContext:
          runAsNonRoot: true
          seccompProfile:
            type: RuntimeDefault
        containers:
        - name: operator
          image: websites:dev
          env:
          - name: RAY_USAGE_STATS_ENABLED
            value: "0"
          - name: RAY_worker_niceness
            value: "0"
          - name: RAYCONCILE_FENCE
            value: server
          - name: RAYCONCILE_RUNTIME
            value: ray
          - name: RAYCONCILE_HTTP_HOST
            value: '::'
          - name: RAYCONCILE_LEASE_NAMESPACE
            value: websites
          resources:
            requests:
              cpu: "250m"
              memory: "1Gi"
            limits:
              memory: "4Gi"
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
          command:
          - sh
          - "-c"
          - ulimit -n 65536 2>/dev/null; (cd / && ray start --head --port=6379 --num-cpus=0 --metrics-export-port=8090 --include-dashboard=false --dashboard-host=127.0.0.1 --no-monitor >/dev/null) && exec "$@"
          - sh
          - rayconcile
          - run
          - /app
          - "--config"
          - /etc/rayconcile/config.yaml
          - "--ray-address=127.0.0.1:6379"
          workingDir: /app
          ports:
          - name: operator
            containerPort: 8080
          - name: gcs-server
            containerPort: 6379
          - name: metrics
            containerPort: 8090
          startupProbe:
            httpGet:
              path: /healthz
              port: 8080
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 150
          livenessProbe:
            httpGet:
              path: /healthz
              port: 8080
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /readyz
              port: 8080
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 3
          volumeMounts:
          - name: config
            mountPath: /etc/rayconcile
            readOnly: true
        affinity:
          podAntiAffinity:
            preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    rayconcile.io/operator: websites
                    rayconcile.io/role: driver
        volumes:
        - name: config
          configMap:
            name: websites-config
        shareProcessNamespace: true
  workerGroupSpecs:
  - groupName: workers
    replicas: 2
    minReplicas: 2
    maxReplicas: 2
    rayStartParams: {}
    template:
      metadata:
        labels:
          rayconcile.io/operator: websites
          rayconcile.io/replica: websites-ray-1
      spec:
        serviceAccountName: websites
        enableServiceLinks: false
        terminationGracePeriodSeconds: 85
        securityContext:
          runAsNonRoot: true
          seccompProfile:
            type: RuntimeDefault
        containers:
        - name: ray-worker
          image: websites:dev
          env:
          - name: RAY_USAGE_STATS_ENABLED
            value: "0"
          - name: RAY_worker_niceness
            value: "0"
          - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
            value: "75"
          resources:
            requests:
              cpu: "100m"
              memory: "768Mi"
            limits:
              cpu: "2"
              memory: "2048Mi"
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
          readinessProbe:
            httpGet:
              path: /api/healthz
              port: 52365
            timeoutSeconds: 10
            periodSeconds: 5
          livenessProbe:
            httpGet:
              path: /api/healthz
              port: 52365
            timeoutSeconds: 10
            initialDelaySeconds: 30
            failureThreshold: 6
