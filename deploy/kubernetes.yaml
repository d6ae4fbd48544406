# Two replicas on an etcd cluster that you run, and a gated vLLM. docs/fleet/control-plane.md says
# how far this was tested.
#
# Its two images need the wheels of `make dist`: one on Python, and one on vLLM's own image. The secret
# `haltgate-tls` has tls.crt, tls.key and ca.crt, and the certificate must name both pods. The secret
# `haltgate-gate` has `token`, a gate's or an observer's. The first tokens are in /data on haltgate-0.
apiVersion: v1
kind: Service
metadata:
  name: haltgate
spec:
  clusterIP: None
  # Gates choose among the replicas themselves, sooner than a probe could.
  publishNotReadyAddresses: true
  selector: { app: haltgate }
  ports:
    - { name: https, port: 7411 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: haltgate
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: haltgate }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: haltgate
spec:
  serviceName: haltgate
  replicas: 2
  # Long enough for cached addresses of the last pod to lapse, before the next is restarted.
  minReadySeconds: 40
  selector:
    matchLabels: { app: haltgate }
  template:
    metadata:
      labels: { app: haltgate }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, runAsUser: 7411, fsGroup: 7411 }
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: { app: haltgate }
      containers:
        - name: haltgate
          image: registry.example/haltgate
          command: [haltgate, serve]
          args:
            - --data=/data
            - --listen=0.0.0.0:7411
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - --etcd=https://etcd-0.etcd:2379,https://etcd-1.etcd:2379,https://etcd-2.etcd:2379
            - --etcd-ca=/tls/ca.crt
            - --etcd-cert=/tls/tls.crt
            - --etcd-key=/tls/tls.key
          ports:
            - { name: https, containerPort: 7411 }
          startupProbe:
            httpGet: { path: /healthz, port: https, scheme: HTTPS }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /healthz, port: https, scheme: HTTPS }
          readinessProbe:
            httpGet: { path: /readyz, port: https, scheme: HTTPS }
            periodSeconds: 2
            timeoutSeconds: 3
          # No CPU limit: a throttled replica answers heartbeats late.
          resources:
            requests: { cpu: "1", memory: 1Gi }
          securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tls, mountPath: /tls, readOnly: true }
      volumes:
        - name: tls
          secret: { secretName: haltgate-tls }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        # A backup is built here before it is sent.
        resources:
          requests: { storage: 4Gi }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  replicas: 2
  selector:
    matchLabels: { app: engine }
  template:
    metadata:
      labels: { app: engine }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Time to finish requests, and to hand back the tokens that its gates have borrowed.
      terminationGracePeriodSeconds: 120
      containers:
        - name: vllm
          image: registry.example/vllm-with-haltgate
          command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct]
          args:
            - --middleware=haltgate.vllm.Middleware
            - --scheduler-cls=haltgate.vllm.Scheduler
          env:
            - name: HALTGATE_URL
              value: https://haltgate-0.haltgate:7411,https://haltgate-1.haltgate:7411
            - { name: HALTGATE_TOKEN_FILE, value: /haltgate/token }
            - { name: HALTGATE_CA_FILE, value: /haltgate/ca.crt }
          ports:
            - { name: http, containerPort: 8000 }
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: 240
          # An outage of the control plane must not restart the engine, which would reload its model.
          livenessProbe:
            httpGet: { path: /health, port: http }
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
          resources:
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            # With no subPath, so that a changed secret reaches the running gates.
            - { name: haltgate, mountPath: /haltgate, readOnly: true }
      volumes:
        - name: haltgate
          projected:
            sources:
              - secret: { name: haltgate-gate }
              - secret: { name: haltgate-tls, items: [{ key: ca.crt, path: ca.crt }] }
---
apiVersion: v1
kind: Service
metadata:
  name: engine
spec:
  selector: { app: engine }
  ports:
    - { name: http, port: 8000 }
