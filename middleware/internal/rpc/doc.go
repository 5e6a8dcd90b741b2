// Package rpc is what dedupgrpc and dedupconnect have in common: the keys, records and rules for unary calls. So a call that
// one of them has recorded is replayed by the other. It imports neither grpc-go nor Connect, since the users of one must not link the other.
//
// An adapter only translates. It describes its errors as a [Framework] and each call as a [Call], and [Server.Serve] decides
// the rest. For clients, [OutcomeOf] says which answers are worth another try. The terms are gRPC's: a failure is a
// google.rpc.Status, and headers and trailers are [Metadata].
//
// dedupconnect is a module of its own, and may be built with a later root than it requires. So what it uses of this package must stay.
package rpc
