// Package shoppb has messages and a service as protoc-gen-gogo generates them, with the parameters
// plugins=grpc and Mgoogle/protobuf/timestamp.proto=github.com/gogo/protobuf/types.
package shoppb
