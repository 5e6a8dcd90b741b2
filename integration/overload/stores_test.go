package overload

import (
	"flag"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9/logging"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	_ "github.com/dedup/dedup/backend/all"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/internal/testnet"
)

var long = flag.Bool("long", false, "run the full loads, and check the figures that depend on the machine's speed")

func TestMain(m *testing.M) {
	logging.Disable()
	os.Exit(m.Run())
}

func needsLong(t *testing.T) {
	if !*long {
		t.Skip("it depends on the machine's speed; make overload runs it")
	}
}

// A store is one server, and the way to a Guard on it.
type store struct {
	name  string
	start func(*testing.T, testserver.Options) *testserver.Server
	url   func(addr string) string
	// wrapped hides the store's type from the Guard, as a user's own wrapper does.
	wrapped bool
}

// inflation returns the bytes that the store sends for each byte of a large value.
func (s store) inflation() float64 {
	if s.name == "mysql" {
		return 4.0 / 3 // base64
	}
	return 1
}

func scheme(name string) func(string) string {
	return func(addr string) string { return name + "://" + addr }
}

func startPostgres(t *testing.T, opts testserver.Options) *testserver.Server {
	return testserver.StartPostgres(t, opts)
}

var stores = []store{
	{name: "redis", url: scheme("redis"), start: func(t *testing.T, opts testserver.Options) *testserver.Server {
		return testserver.StartRedis(t, opts).Server
	}},
	{name: "etcd", url: scheme("etcd"), start: func(t *testing.T, opts testserver.Options) *testserver.Server {
		return testserver.StartEtcd(t, 1, opts).Servers[0]
	}},
	{name: "zk", url: scheme("zk"), start: func(t *testing.T, opts testserver.Options) *testserver.Server {
		return testserver.StartZooKeeper(t, 1, opts).Servers[0]
	}},
	{name: "postgres", url: testserver.PostgresAt, start: startPostgres},
	{name: "mysql", url: testserver.MySQLAt, start: func(t *testing.T, opts testserver.Options) *testserver.Server {
		return testserver.StartMySQL(t, opts)
	}},
	{name: "wrapped", url: testserver.PostgresAt, start: startPostgres, wrapped: true},
}

// A site is a Guard with the default settings, some way from a server of its own.
type site struct {
	*testing.T
	store  store
	server *testserver.Server
	link   *narrowLink // nil unless the plan has one
	g      *dedup.Guard
}

// A plan says where a test runs.
type plan struct {
	delays         []time.Duration
	except         string // the name of a store
	bytesPerSecond int    // of requests on the link; 0 for no limit
	sideBySide     bool   // the test needs little CPU, so the stores can run at once
	freezable      bool   // PostgreSQL needs a proxy for that, which would slow other tests
}

// run runs test on each store at each distance. That is usually one at a time, since they would compete for the CPU.
func (p plan) run(t *testing.T, test func(*site)) {
	for _, s := range stores {
		if s.name == p.except {
			continue
		}
		for _, delay := range p.delays {
			t.Run(fmt.Sprint(s.name, "/", delay), func(t *testing.T) {
				if p.sideBySide {
					t.Parallel()
				}
				var opts testserver.Options
				if p.freezable {
					opts.Network = testserver.NewNetwork(t, 0)
				}
				server := s.start(t, opts)
				addr := server.Addr
				var link *narrowLink
				if p.bytesPerSecond > 0 {
					link = &narrowLink{bytesPerSecond: p.bytesPerSecond}
					addr = link.to(t, addr)
				}
				opened := storetest.OpenStore(t, s.url(testserver.Away(t, addr, delay)))
				if s.wrapped {
					opened = struct{ backend.Store }{opened}
				}
				test(&site{t, s, server, link, storetest.New(t, opened)})
			})
		}
	}
}

var nearAndFar = []time.Duration{0, 5 * time.Millisecond}

// A narrowLink carries the requests of all connections, in order of arrival.
type narrowLink struct {
	bytesPerSecond int
	sent           atomic.Int64 // bytes

	mu        sync.Mutex
	busyUntil time.Time
}

// to returns an address at which target is behind the link.
func (l *narrowLink) to(t *testing.T, target string) string {
	proxy := testnet.NewProxy(t, target)
	proxy.FilterRequests(func(_ *testnet.Conn, chunk []byte) []byte {
		l.sent.Add(int64(len(chunk)))
		time.Sleep(time.Until(l.reserve(len(chunk))))
		return chunk
	})
	return proxy.Addr
}

// reserve returns when so many bytes will have passed.
func (l *narrowLink) reserve(bytes int) time.Time {
	// A sleep ends late. Unless the next chunk can make up for that, a lone connection gets less than the link's speed.
	const oversleep = 2 * time.Millisecond
	l.mu.Lock()
	defer l.mu.Unlock()
	if idleSince := time.Now().Add(-oversleep); l.busyUntil.Before(idleSince) {
		l.busyUntil = idleSince
	}
	l.busyUntil = l.busyUntil.Add(time.Duration(bytes) * time.Second / time.Duration(l.bytesPerSecond))
	return l.busyUntil
}
