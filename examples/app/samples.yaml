# Apps to apply, or to give to `rayconcile chaos`. Documents that share a name are versions of one
# object.
apiVersion: demo.example.com/v1
kind: App
metadata: {name: shop}
spec: {image: "shop:1", replicas: 5}
---
apiVersion: demo.example.com/v1
kind: App
metadata: {name: shop}
spec: {image: "shop:2", host: shop.example.com, autoscale: {minReplicas: 2, maxReplicas: 10}}
---
apiVersion: demo.example.com/v1
kind: App
metadata: {name: wiki}
spec: {image: "wiki:1"}
---
apiVersion: demo.example.com/v1
kind: App
metadata: {name: wiki}
spec: {image: "wiki:1", migrate: [migrate, --all]}
