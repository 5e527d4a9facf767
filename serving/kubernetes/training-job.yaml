# One training run on four workers, under MultiWorkerMirroredStrategy. We have not run it on a cluster.
#
# Before `kubectl apply -f`: build an image with the package and `tensorflow[and-cuda]` installed, and create
# a ReadWriteMany claim named `training` that holds the corpus. To change the number of workers, change
# `completions`, `parallelism` and the list in TF_CONFIG together.
#
# When a worker dies, the others exit with an error. Kubernetes starts them again, and the run resumes.
#
# A worker runs any graph that is sent to its port, so only the other workers may reach it. The policy comes
# first, to be in force before the pods start. It names no port, because NCCL picks its own.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: train
spec:
  podSelector:
    matchLabels: {job-name: train}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {job-name: train}
---
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
  ports:
    - port: 2222
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed  # names the pods train-0, train-1, ...
  completions: 4
  parallelism: 4
  backoffLimit: 100
  template:
    spec:
      subdomain: train
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 300  # SIGTERM saves a checkpoint first
      containers:
        - name: worker
          image: your-registry/keras-transformer:0.1.0
          command: [keras-transformer, train]
          args:
            - --source=/data/train.en
            - --target=/data/train.de
            - --preset=base
            - --out=/data/runs/ende
          env:
            - name: INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: TF_CONFIG
              value: >-
                {"cluster": {"worker": ["train-0.train:2222", "train-1.train:2222",
                "train-2.train:2222", "train-3.train:2222"]},
                "task": {"type": "worker", "index": $(INDEX)}}
          ports:
            - containerPort: 2222
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - name: data
              mountPath: /data
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: training
