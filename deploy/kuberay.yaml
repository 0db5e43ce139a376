# Needs the KubeRay operator, an image built from deploy/Dockerfile, and two tokens, one for
# the service's clients and one for Ray:
#
#   kubectl create secret generic coordinator \
#     --from-file=token=<(openssl rand -hex 24) --from-file=ray-token=<(openssl rand -hex 32 | tr -d '\n')
#   kubectl apply -f deploy/kuberay.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: coordinator
data:
  service.toml: |
    worker = "example_worker:Shard"

    [group]
    tensor_parallel = 2

    [launcher]
    kind = "ray"
    address = "auto"

    [http]
    host = "::"  # IPv6 and IPv4
    port = 8470
    token_file = "/run/secrets/coordinator/token"

    [restart]
    max_restarts = 10

    [log]
    format = "json"
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ranks
spec:
  headGroupSpec:
    rayStartParams:
      port: "6379"
      num-cpus: "0"
      include-dashboard: "false"
    template:
      metadata:
        labels: {app.kubernetes.io/part-of: coordinator}
      spec:
        securityContext: {runAsNonRoot: true}
        containers:
          - name: ray-head
            image: rank-coordinator:0.1.0
            env:
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: coordinator, key: ray-token}
            ports:
              - {name: gcs-server, containerPort: 6379}
            resources:
              limits: {cpu: "1", memory: 4Gi}
            # KubeRay's own probes need Ray's dashboard agent, which the image does not have.
            readinessProbe:
              tcpSocket: {port: 6379}
            livenessProbe:
              tcpSocket: {port: 6379}
              initialDelaySeconds: 60
  workerGroupSpecs:
    - groupName: ranks
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams:
        node-manager-port: "6380"
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: coordinator}
        spec:
          securityContext: {runAsNonRoot: true}
          containers:
            - name: ray-worker
              image: rank-coordinator:0.1.0
              env:
                - {name: RAY_AUTH_MODE, value: token}
                - name: RAY_AUTH_TOKEN
                  valueFrom:
                    secretKeyRef: {name: coordinator, key: ray-token}
              resources:
                # For GPU ranks, add nvidia.com/gpu here, and device = "cuda" to [group] above.
                limits: {cpu: "4", memory: 16Gi}
              readinessProbe:
                tcpSocket: {port: 6380}
              livenessProbe:
                tcpSocket: {port: 6380}
                initialDelaySeconds: 60
---
# The service has a pod of its own. In the head's pod it would keep the head unready until the
# ranks were up, and the ranks' pods wait for the head.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: coordinator
spec:
  replicas: 1
  # A second service could not place its ranks while the first holds them.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: coordinator}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: coordinator
        app.kubernetes.io/part-of: coordinator
    spec:
      securityContext: {runAsNonRoot: true}
      terminationGracePeriodSeconds: 100
      containers:
        - name: coordinator
          image: rank-coordinator:0.1.0
          # A caller must be on a node of the cluster, so the pod joins as one that takes no ranks.
          command:
            - sh
            - -c
            - >-
              ray start --address=ranks-head-svc:6379 --num-cpus=0 --num-gpus=0
              --object-store-memory=100000000
              && exec coordinator serve /etc/coordinator/service.toml
          env:
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: coordinator, key: ray-token}
          ports:
            - {name: http, containerPort: 8470}
          resources:
            limits: {cpu: "1", memory: 2Gi}
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            failureThreshold: 1
          volumeMounts:
            - {name: config, mountPath: /etc/coordinator, readOnly: true}
            - {name: token, mountPath: /run/secrets/coordinator, readOnly: true}
      volumes:
        - name: config
          configMap: {name: coordinator}
        - name: token
          secret:
            secretName: coordinator
            items: [{key: token, path: token}]
---
apiVersion: v1
kind: Service
metadata:
  name: coordinator
spec:
  selector: {app.kubernetes.io/name: coordinator}
  ports:
    - {name: http, port: 8470, targetPort: http}
---
# torch's store and gloo trust whoever reaches them, so only the HTTP port is open to others.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: coordinator
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: coordinator}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: coordinator}
    - ports:
        - port: 8470
