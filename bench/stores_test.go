package bench

import (
	"context"
	"io"
	"log"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	gozk "github.com/go-zookeeper/zk"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/storekit"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

func BenchmarkEtcdAcquire(b *testing.B) {
	addr := testserver.StartEtcd(b, 1, testserver.Options{}).Hosts()
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{addr}})
	must(b, err)
	defer client.Close()
	session, err := concurrency.NewSession(client)
	must(b, err)
	defer session.Orphan()

	// The locks must not expire in somebody's turn.
	g := storetest.Open(b, "etcd://"+addr+"?lock_ttl=1h")
	f := field{b: b}
	f.add("Mutex.TryLock", func(ctx context.Context, key string) error { return concurrency.NewMutex(session, key).TryLock(ctx) })
	f.add("Acquire", func(ctx context.Context, key string) error { return errOf(g.Acquire(ctx, key)) })
	f.compare()
}

func BenchmarkZooKeeperAcquire(b *testing.B) {
	addr := testserver.StartZooKeeper(b, 1, testserver.Options{}).Hosts()
	conn, _, err := gozk.Connect([]string{addr}, ttl, gozk.WithLogger(log.New(io.Discard, "", 0)))
	must(b, err)
	defer conn.Close()

	g, acl := storetest.Open(b, "zk://"+addr+"?lock_ttl=1h"), gozk.WorldACL(gozk.PermAll)
	f := field{b: b}
	f.add("zk.NewLock", func(_ context.Context, key string) error { return gozk.NewLock(conn, "/"+key, acl).Lock() })
	f.add("Acquire", func(ctx context.Context, key string) error { return errOf(g.Acquire(ctx, key)) })
	f.compare()
}

func BenchmarkMemoryAcquire(b *testing.B) {
	// Watermill's repository cannot be closed, and frees its keys only after its window,
	// so that is short. Each turn's keys outlive that turn and are gone before the next.
	window := 2 * *turnLength
	repository, err := middleware.NewMapExpiringKeyRepository(window)
	must(b, err)
	g := storetest.Open(b, "memory://", dedup.WithLockTTL(window))
	f := field{b: b, reset: func() { sleepUntilFreed(window) }}
	f.add("Watermill's map", func(ctx context.Context, key string) error {
		duplicate, err := repository.IsDuplicate(ctx, key)
		return expect(!duplicate, err)
	})
	f.add("Acquire", func(ctx context.Context, key string) error { return errOf(g.Acquire(ctx, key)) })
	alone := storetest.New(b, storekit.New(storekit.Config{Send: forget, InProcess: true}))
	f.add("the Guard without a store", func(ctx context.Context, key string) error { return errOf(alone.Acquire(ctx, key)) })
	wrapped := storetest.New(b, struct{ backend.Store }{storetest.OpenStore(b, "memory://")}, dedup.WithLockTTL(window))
	f.add("Acquire, through a wrapper", func(ctx context.Context, key string) error { return errOf(wrapped.Acquire(ctx, key)) })
	f.compare()
}

// forget lets every claim win, which leaves the Guard's own share of a call.
func forget(_ context.Context, ops []*storekit.Op) error {
	ops[0].Current, ops[0].Err = ops[0].Value, nil
	return nil
}

// sleepUntilFreed covers Watermill's sweep, every half window, and the memory store's, a second late.
func sleepUntilFreed(window time.Duration) { time.Sleep(window*3/2 + 1500*time.Millisecond) }
