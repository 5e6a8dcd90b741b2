// Package dedupconnect runs a unary procedure of Connect once for each idempotency key, and gives each retry the
// first response. [NewInterceptor] is the server's side, and [NewClientInterceptor] the client's.
//
// It cannot make a handler's effect happen exactly once. If the process dies after the effect, a retry runs
// the handler again. So does a retry after the handler's error, which a client may make
// in spite of being told not to, or because the error never reached it. Streams are not protected.
//
// It works with the Connect, gRPC and gRPC-Web protocols. Messages must be protocol buffers, in binary or as JSON.
// They are compared once they are decoded, so a retry may differ in protocol, codec and compression.
//
// The keys, records and refusals are those of dedupgrpc, so a service can move from one to the other while clients retry.
// This package does not link grpc-go. What Connect adds is this:
//
//   - A replay has the headers and trailers that the handler set on its [connect.Response], in its [connect.CallInfo] or
//     in the Meta of a final error. Those of outer interceptors are not stored.
//   - In a replay, an outer interceptor gets a [connect.AnyResponse] that is no *connect.Response[T]. Its Any is the generated message.
//   - An outer interceptor must wait for this one to return, since the CallInfo is not safe for concurrent use. See [NewInterceptor] for timeouts.
//   - A value whose name ends in "-Bin" must be base64, as [connect.EncodeBinaryHeader] makes it. A replay encodes any other.
//   - Where dedupgrpc has the trailers "dedup-ran" and "grpc-retry-pushback-ms", the Connect protocol has headers.
//     A client finds them in the error's Meta with every protocol.
package dedupconnect
