# Manifests with the spellings that people and generators use, and the server changes.
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, labels: {app: web}, annotations: {}, creationTimestamp: null}
spec:
  replicas: 2
  paused: false
  strategy: {}
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}, creationTimestamp: null}
    spec:
      hostNetwork: false
      nodeSelector: {}
      imagePullSecrets: []
      initContainers: []
      affinity: {}
      securityContext: {runAsUser: 0}
      tolerations: [{key: gpu, operator: Exists, value: "", effect: NoSchedule}]
      containers:
        - name: web
          image: nginx
          args: []
          envFrom: []
          ports: [{containerPort: 80, name: http}, {containerPort: 53, protocol: UDP}]
          env:
            - {name: EMPTY, value: ""}
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: CPUS, valueFrom: {resourceFieldRef: {resource: limits.cpu}}}
            - {name: KEY, valueFrom: {secretKeyRef: {name: s, key: k, optional: false}}}
          resources:
            requests: {cpu: 0.5, memory: 1024Mi}
            limits: {cpu: 1000m, memory: 1.5Gi, nvidia.com/gpu: 1}
          readinessProbe: {httpGet: {path: /, port: http}, initialDelaySeconds: 0}
          volumeMounts: [{name: scratch, mountPath: /scratch, readOnly: false}]
        - {name: side, image: busybox, env: [], ports: [], volumeMounts: [], resources: {}}
      volumes:
        - {name: scratch, emptyDir: {sizeLimit: 0.5Gi}}
        - {name: empty, emptyDir: {}}
        - {name: settings, configMap: {name: settings, items: [{key: a, path: a}]}}
        - {name: token, projected: {sources: [{serviceAccountToken: {path: token}}]}}
        - {name: facts, downwardAPI: {items: [{path: n, fieldRef: {fieldPath: metadata.name}}]}}
status: {}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  serviceName: db
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec: {containers: [{name: db, image: postgres, resources: {limits: {cpu: 2}}}]}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1024Mi}}}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  selector: {app: web}
  publishNotReadyAddresses: false
  ports: [{name: http, port: 80, targetPort: http}, {name: dns, port: 53, protocol: UDP}]
---
apiVersion: v1
kind: Service
metadata: {name: allocated}
spec: {type: NodePort, clusterIP: "", selector: {app: web}, ports: [{port: 80}]}
---
apiVersion: v1
kind: Secret
metadata: {name: s}
type: Opaque
data: {k: dg==}
stringData: {password: hunter2, empty: ""}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data: {a: "line one\nline two\n", value: ""}
binaryData: {}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: empty, labels: {}}
data: {}
---
apiVersion: batch/v1
kind: Job
metadata: {name: once}
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      containers: [{name: once, image: busybox, command: ["true"], resources: {requests: {cpu: "0.1"}}}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data}
spec: {accessModes: [ReadWriteOnce], storageClassName: "", resources: {requests: {storage: 0.5Gi}}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: reader}
rules: [{apiGroups: [""], resources: [pods], resourceNames: [], verbs: [get, list]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: reader}
roleRef: {kind: Role, name: reader}
subjects: [{kind: User, name: ann}, {kind: ServiceAccount, name: web, apiGroup: ""}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: web}
spec: {podSelector: {}, ingress: [{ports: [{port: 80}]}]}
---
apiVersion: writes.example.com/v1
kind: Owner
metadata: {name: custom, annotations: {}}
spec: {size: 1.0, off: false, none: [], nothing: {}, text: "", items: [{a: 1}], nested: {deep: {x: 0}}}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: account, labels: {app: web}}
imagePullSecrets: [{name: registry}]
secrets: [{name: token}]
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent}
spec:
  selector: {matchLabels: {app: agent}}
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 2}}
  template:
    metadata: {labels: {app: agent}}
    spec: {hostNetwork: true, containers: [{name: agent, image: agent, args: [-a, -b]}]}
---
apiVersion: apps/v1
kind: ReplicaSet
metadata: {name: workers}
spec:
  replicas: 0
  selector: {matchLabels: {app: worker}}
  template:
    metadata: {labels: {app: worker}}
    spec: {nodeSelector: {disk: ssd}, containers: [{name: worker, image: worker}]}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: nightly}
spec:
  schedule: 0 3 * * *
  suspend: false
  jobTemplate:
    spec: {template: {spec: {restartPolicy: Never, containers: [{name: job, image: job}]}}}
---
apiVersion: v1
kind: PodTemplate
metadata: {name: pod, annotations: {note: text}}
template:
  spec:
    imagePullSecrets: [{name: registry}]
    hostAliases: [{ip: 127.0.0.1, hostnames: [db]}]
    containers: [{name: pod, image: pod, env: [{name: A, value: a}, {name: B, value: b}]}]
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: front}
spec:
  tls: [{hosts: [web.example.com], secretName: tls}]
  defaultBackend: {service: {name: web, port: {number: 80}}}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: scaler}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}
  maxReplicas: 5
  metrics: [{type: Resource, resource: {name: cpu, target: {type: AverageValue, averageValue: 0.5}}}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: budget}
spec: {minAvailable: 1, selector: {matchLabels: {app: web}}}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: quota}
spec: {hard: {count/widgets.example.com: "10", count/gadgets.example.com: "5"}}
---
apiVersion: v1
kind: LimitRange
metadata: {name: limits}
spec: {limits: [{type: Container, max: {cpu: "2"}}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: slice}
addressType: FQDN
endpoints: [{addresses: [db.example.com]}]
ports: [{name: sql, port: 5432, protocol: TCP}]
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata: {name: lock}
spec: {holderIdentity: web-01, leaseDurationSeconds: 10}
