# Needs Kubeflow Trainer 2 with its torch-distributed runtime, an image built from
# deploy/Dockerfile, and the secret that the pods prove to each other:
#
#   kubectl create secret generic coordinator-nodes --from-file=token=<(openssl rand -hex 32)
#   kubectl apply -f deploy/trainjob.yaml
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    image: rank-coordinator:0.1.0
    # Trainer sets PET_NNODES, PET_NPROC_PER_NODE, PET_NODE_RANK and the first pod's address.
    command: [coordinator, run, --max-restarts, "2", example_train.py]
    numNodes: 2
    numProcPerNode: 2
    resourcesPerNode:
      # For GPUs add nvidia.com/gpu, and remove numProcPerNode: there is then a rank for each.
      limits: {cpu: "4", memory: 16Gi}
    env:
      - name: COORDINATOR_TOKEN
        valueFrom:
          secretKeyRef: {name: coordinator-nodes, key: token}
