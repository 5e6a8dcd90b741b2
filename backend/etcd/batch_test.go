package etcd_test

import (
	"context"
	"fmt"
	"slices"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/etcd"
	"github.com/dedup/dedup/backend/internal/batch"
	"github.com/dedup/dedup/backend/internal/batchtest"
	"github.com/dedup/dedup/internal/testserver"
)

// watched returns a store that passes each request to inspect before it is sent.
func watched(t *testing.T, inspect func(request []byte), flags ...string) (*etcd.Store, *clientv3.Client) {
	intercept := func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		inspect(fmt.Append(nil, request))
		return invoke(ctx, method, request, reply, conn, opts...)
	}
	client := connect(t, clientv3.Config{
		Endpoints:   []string{testserver.StartEtcd(t, 1, testserver.Options{Config: flags}).Hosts()},
		DialOptions: []grpc.DialOption{grpc.WithChainUnaryInterceptor(intercept)},
	})
	store := etcd.New(client, etcd.Options{})
	t.Cleanup(func() { _ = store.Close() })
	return store, client
}

func TestBatches(t *testing.T) {
	t.Parallel()
	requests := 0
	store, _ := watched(t, func([]byte) { requests++ })
	batchtest.ActsInOrder(t, store.Send())

	// As many keys as fit, each with duplicates. The lease may need a grant.
	var ops []batch.Op
	for i := range 3 * 127 {
		ops = append(ops, batchtest.Op(batch.Create, fmt.Sprint(i%127)))
	}
	requests = 0
	if got := slices.Compact(batchtest.Outcomes(store.Send().Run(t.Context(), ops...))); len(got) != 1 || got[0] != "new" || requests > 3 {
		t.Errorf("%d requests gave %q", requests, got)
	}
}

func TestABatchThatIsRefusedGoesAgainCallByCall(t *testing.T) {
	t.Parallel()
	store, client := watched(t, func([]byte) {}, "--max-txn-ops=4", "--max-request-bytes=100000")
	create := func(keys ...string) (ops []batch.Op) {
		for _, key := range keys {
			ops = append(ops, batchtest.Op(batch.Create, key))
		}
		return ops
	}
	check := func(what string, ops []batch.Op, want ...string) {
		if got := batchtest.Outcomes(store.Send().Run(t.Context(), ops...)); !slices.Equal(got, want) {
			t.Errorf("%s: %q", what, got)
		}
	}
	check("too many", create("a", "b", "c", "d", "e"), "new", "new", "new", "new", "new")

	withLarge := create("f", "g")
	withLarge[0].Value = make([]byte, 200_000)
	check("one too large", withLarge, "failed", "new")

	last, err := client.Get(t.Context(), "g")
	must(t, err)
	must(t, errOf(client.Revoke(t.Context(), clientv3.LeaseID(last.Kvs[0].Lease))))
	check("the lease is gone", create("h", "i"), "new", "new")
}

func TestJammed(t *testing.T) {
	t.Parallel()
	batchtest.Jammed(t, func(inspect func([]byte)) backend.Store {
		store, _ := watched(t, inspect)
		return store
	})
}
