# Serves a bundle by its reference, on CPUs. docs/shipping.md explains it. Before `kubectl apply`:
#   - put in your image, built from docker/Dockerfile with --target cpu, and the reference from `s1rt push`;
#   - kubectl create secret generic s1rt --from-literal=api-key=KEY
#   - give the pods read access to the bucket, through their service account or a secret named s1rt-storage.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: s1rt
spec:
  replicas: 2
  selector:
    matchLabels: {app: s1rt}
  strategy:
    # An old pod stops only once a new one has loaded its model and given the known answer.
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: s1rt}
    spec:
      # Longer than the sleep below, the upload of a body (30 s) and the deadline together.
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
      containers:
        - name: s1rt
          image: registry.example.com/s1rt:cpu
          command: [s1rt, serve]
          args: [$(REFERENCE), --host, 0.0.0.0, --port, "8000", --backend, cpu, --deadline, "30"]
          env:
            - name: REFERENCE
              value: s3://BUCKET/PATH@sha256:HEX
            - name: S1RT_API_KEY
              valueFrom:
                secretKeyRef: {name: s1rt, key: api-key}
          envFrom:
            - secretRef: {name: s1rt-storage, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          # The port opens after the pull, so this allows ten minutes for pulling and loading.
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          # On SIGTERM the server closes its port and finishes what it holds. The sleep comes first, so that
          # the cluster has stopped sending it requests by then.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "10"]
          # The server takes as many threads as its CPU limit.
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: s1rt
spec:
  selector: {app: s1rt}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: s1rt
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: s1rt}
