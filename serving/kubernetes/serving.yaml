# TensorFlow Serving on Kubernetes. We have not run it on a cluster: see docs/deployment.md.
#
# Create a claim named `models` that every node can mount and that holds ende/1, then `kubectl apply -k serving`.
#
# TF Serving has no authentication, and any gRPC caller can replace its model config. So only the pods here that
# have the label below may call, and all pods of a namespace that has it. A node's probes are always let in.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: translator
spec:
  podSelector:
    matchLabels: {app: translator}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {translator-client: "true"}
        - namespaceSelector:
            matchLabels: {translator-client: "true"}
      ports:
        - port: 8500
        - port: 8501
    - from:  # Prometheus needs only the REST port, which cannot change the config.
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - port: 8501
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: translator
spec:
  # The autoscaler sets `replicas`. Given here, it would be reset by every `apply`.
  selector:
    matchLabels: {app: translator}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: translator}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8501"
        prometheus.io/path: /monitoring/prometheus/metrics
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 95
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: translator}
      containers:
        - name: serving
          image: tensorflow/serving:2.20.0
          args:
            - --model_config_file=/etc/tensorflow-serving/models.config
            - --model_config_file_poll_wait_seconds=10
            - --allow_version_labels_for_unavailable_models=true
            - --enable_batching=true
            - --batching_parameters_file=/etc/tensorflow-serving/batching.config
            - --grpc_max_threads=2048  # batching.config explains these two
            - --rest_api_num_threads=512
            - --monitoring_config_file=/etc/tensorflow-serving/monitoring.config
            # TensorFlow would size its pools by the node's cores, not by this pod's share.
            - --tensorflow_intra_op_parallelism=2
            - --tensorflow_inter_op_parallelism=2
            # Clients look the Service up again only when a connection ends. This lets them find new pods.
            - --grpc_channel_arguments=grpc.max_connection_age_ms=30000
          ports:
            - {name: grpc, containerPort: 8500}
            - {name: http, containerPort: 8501}
          resources:
            requests: {cpu: "2", memory: 4Gi}  # two versions are in memory during a hand-over
            limits: {memory: 4Gi}
          startupProbe:  # The ports open once the model is loaded and warm.
            tcpSocket: {port: grpc}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:  # This is 404 with no version loaded, when /v1/models/ende is still 200.
            httpGet: {port: http, path: /v1/models/ende/metadata}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          livenessProbe:  # Not HTTP, which waits behind REST predictions: a busy pod would be killed.
            tcpSocket: {port: grpc}
            periodSeconds: 20
          lifecycle:
            preStop:  # TF Serving does not drain. It goes on answering here while clients move away.
              exec: {command: [sleep, "90"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: config, mountPath: /etc/tensorflow-serving, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: config
          configMap: {name: translator}
        - name: tmp
          emptyDir: {}
---
# For REST, and for gRPC behind a proxy or a mesh.
apiVersion: v1
kind: Service
metadata:
  name: translator
spec:
  selector: {app: translator}
  ports:
    - {name: grpc, port: 8500, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    - {name: http, port: 8501, targetPort: http}
---
# For gRPC clients that spread requests themselves: this name has one address for each ready pod.
apiVersion: v1
kind: Service
metadata:
  name: translator-pods
spec:
  clusterIP: None
  selector: {app: translator}
  ports:
    - {name: grpc, port: 8500, targetPort: grpc}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: translator
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: translator}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 60  # loading a version is a burst of CPU, on every pod at once
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: translator
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: translator}
