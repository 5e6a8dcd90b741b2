package zk_test

import (
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"log"
	"regexp"
	"strings"
	"testing"
	"time"

	gozk "github.com/go-zookeeper/zk"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/zk"
	"github.com/dedup/dedup/conformance"
	"github.com/dedup/dedup/integration/storefaults"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

func TestMain(m *testing.M) { storetest.Main(m) }

// slack is for the rounding of the leader's clock.
const slack = 10 * time.Millisecond

var must, errOf = storetest.Must, storetest.ErrOf

func startOne(t *testing.T) (addr string) {
	return testserver.StartZooKeeper(t, 1, testserver.Options{}).Hosts()
}

// connect returns a plain client, with no credentials.
func connect(t *testing.T, addr string) *gozk.Conn {
	conn, events, err := gozk.Connect([]string{addr}, 10*time.Second, gozk.WithLogger(log.New(io.Discard, "", 0)))
	must(t, err)
	t.Cleanup(func() {
		conn.Close()
		for range events {
			// It is closed when the client's goroutines have ended.
		}
	})
	return conn
}

func TestConformance(t *testing.T) {
	for name, start := range map[string]func(t *testing.T) (url string){
		"one node": func(t *testing.T) string { return testserver.ZooKeeperURL(t) },
		"three nodes": func(t *testing.T) string {
			return "zk://" + testserver.StartZooKeeper(t, 3, testserver.Options{}).Hosts()
		},
		"TLS, client certificate, user and root": func(t *testing.T) string {
			certs := testserver.NewCerts(t)
			addr := testserver.StartZooKeeper(t, 1, testserver.Options{Certs: certs}).Hosts()
			return "zk+tls://app:p%40ss@" + addr + "/apps/shop/dedup?" + certs.TrustParam() + "&" + certs.IdentityParams()
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			conformance.Run(t, storefaults.Config(start(t), slack))
		})
	}
}

func TestReadyLeavesNoNode(t *testing.T) {
	t.Parallel()
	addr := startOne(t)
	storefaults.StaysReady(t, "zk://"+addr)
	conn := connect(t, addr)
	shards, _, err := conn.Children("/dedup")
	must(t, err)
	for _, shard := range shards {
		if left, _, err := conn.Children("/dedup/" + shard); len(left) > 0 || err != nil {
			t.Errorf("the shard %s has %v, %v", shard, left, err)
		}
	}
}

// This is format version 1 as docs/internals/storage-format.md gives it. Never change it to make a test pass.
func TestGoldenNode(t *testing.T) {
	t.Parallel()
	const path, guard, data = "/dedup/5d/k", "a0a1a2a3a4a5a6a7", "01" + "a0a1a2a3a4a5a6a7" + "000000000036ee80" + "76"
	ctx, conn := t.Context(), connect(t, startOne(t))
	store := zk.New(conn, zk.Options{})

	must(t, errOf(store.Create(ctx, "k", []byte("v"), time.Hour)))
	written, _, err := conn.Get(path)
	must(t, err)
	children, _, err := conn.Children(path)
	must(t, err)
	if !regexp.MustCompile("^[0-9a-f]{16}$").MatchString(strings.Join(children, ",")) || hex.EncodeToString(written) != strings.Replace(data, guard, children[0], 1) {
		t.Errorf("wrote %x with the children %q", written, children)
	}
	must(t, errOf(store.Delete(ctx, "k", []byte("v"))))

	golden, _ := hex.DecodeString(data)
	anyone := gozk.WorldACL(gozk.PermAll)
	must(t, errors.Join(errOf(conn.Create(path, golden, 0, anyone)), errOf(conn.Create(path+"/"+guard, nil, 0, anyone))))
	if current, err := store.Swap(ctx, "k", []byte("v"), []byte("w"), time.Hour); string(current) != "w" {
		t.Errorf("Swap = %q, %v", current, err)
	}

	must(t, conn.Delete(path+"/"+guard, -1))
	if _, err := store.Get(ctx, "k"); err == nil || !strings.Contains(err.Error(), "lacks its child") {
		t.Errorf("without the guard, Get fails with %v", err)
	}

	golden[0] = 2
	must(t, errOf(conn.Set(path, golden, -1)))
	if current, err := store.Create(ctx, "k", []byte("x"), time.Hour); err == nil {
		t.Errorf("on an unknown version, Create = %q", current)
	}
	must(t, store.Close())
	must(t, errOf(conn.Sync("/"))) // the borrowed connection is still open
}

func TestNodesAreTheUsersAlone(t *testing.T) {
	t.Parallel()
	addr := startOne(t)
	store := storetest.OpenStore(t, "zk://app:secret@"+addr)
	must(t, errOf(store.Create(t.Context(), "k", []byte("v"), time.Hour)))
	must(t, errOf(store.Create(t.Context(), "l/id", []byte("v"), backend.Forever)))
	stranger := connect(t, addr)
	for _, path := range []string{"/dedup", "/dedup/clock", "/dedup/5d", "/dedup/5d/k", "/dedup/lists", "/dedup/lists/l/all", "/dedup/lists/l/all/id"} {
		if _, _, err := stranger.Get(path); !errors.Is(err, gozk.ErrNoAuth) {
			t.Errorf("reading %s without credentials: %v", path, err)
		}
	}
}

func TestDrainsAllButLiveRecords(t *testing.T) {
	testserver.Slow(t)
	addr := startOne(t)
	ctx, conn, g := t.Context(), connect(t, addr), storetest.Open(t, "zk://"+addr+"?timeout=30s")
	must(t, g.Transition(ctx, "lasting", "", "new"))
	storetest.Flood(t, g, 2*time.Second)

	flooded := time.Now()
	testserver.Eventually(t, "the sweeper", func() error {
		records := countRecords(t, conn)
		if records != 1 {
			time.Sleep(time.Second)
			return fmt.Errorf("%d records are left", records)
		}
		return nil
	})
	t.Logf("drained %v after the last lock", time.Since(flooded).Round(time.Second))
	must(t, g.Transition(ctx, "lasting", "new", "paid"))
}
