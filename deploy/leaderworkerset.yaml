# Needs the LeaderWorkerSet controller, an image built from deploy/Dockerfile, and two tokens, one
# for the service's clients and one that the pods prove to each other:
#
#   kubectl create secret generic coordinator \
#     --from-file=token=<(openssl rand -hex 24) --from-file=node-token=<(openssl rand -hex 32)
#   kubectl apply -f deploy/leaderworkerset.yaml
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: shards
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      metadata:
        labels: {app.kubernetes.io/part-of: coordinator, role: leader}
      spec:
        securityContext: {runAsNonRoot: true}
        terminationGracePeriodSeconds: 100
        containers:
          - name: service
            image: rank-coordinator:0.1.0
            command:
              - coordinator
              - serve
              - service.toml
              - --hosts=$(LWS_LEADER_ADDRESS):29500
              - --nnodes=$(LWS_GROUP_SIZE)
              - "--host=::"  # IPv6 and IPv4
              - --token-file=/run/secrets/coordinator/token
              - --json-logs
            env: &node-token
              - name: COORDINATOR_TOKEN
                valueFrom:
                  secretKeyRef: {name: coordinator, key: node-token}
            ports:
              - {name: http, containerPort: 8470}
            # For GPU ranks, add nvidia.com/gpu here.
            resources: &resources
              limits: {cpu: "4", memory: 16Gi}
            volumeMounts:
              - {name: token, mountPath: /run/secrets/coordinator, readOnly: true}
            livenessProbe:
              httpGet: {path: /livez, port: http}
              initialDelaySeconds: 10
            readinessProbe:
              httpGet: {path: /readyz, port: http}
        volumes:
          - name: token
            secret:
              secretName: coordinator
              items: [{key: token, path: token}]
    workerTemplate:
      metadata:
        labels: {app.kubernetes.io/part-of: coordinator, role: worker}
      spec:
        securityContext: {runAsNonRoot: true}
        terminationGracePeriodSeconds: 100
        containers:
          - name: node
            image: rank-coordinator:0.1.0
            command:
              - coordinator
              - join
              - $(LWS_LEADER_ADDRESS):29500
              - --node-rank=$(LWS_WORKER_INDEX)
            env: *node-token
            resources: *resources
---
apiVersion: v1
kind: Service
metadata:
  name: coordinator
spec:
  selector: {app.kubernetes.io/part-of: coordinator, role: leader}
  ports:
    - {name: http, port: 8470, targetPort: http}
---
# torch's store and gloo trust the network, so only the service's port is open to other pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: coordinator
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: coordinator}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: coordinator}
    - ports:
        - {port: 8470}
