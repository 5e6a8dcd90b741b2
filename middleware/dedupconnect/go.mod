module github.com/dedup/dedup/middleware/dedupconnect

go 1.26.0

require (
	connectrpc.com/connect v1.21.1
	github.com/dedup/dedup v0.0.0-20270102153236-db96bd87607a
	google.golang.org/genproto/googleapis/rpc v0.0.0-20260803160001-6ac0973c030d
	google.golang.org/protobuf v1.36.11
)

require go.uber.org/goleak v1.3.0 // indirect

// This holds only in the checkout. A user gets the commit that is required above, or a later one.
replace github.com/dedup/dedup => ../..
