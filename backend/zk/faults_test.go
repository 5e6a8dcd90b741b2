package zk_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"sync"
	"testing"
	"time"

	gozk "github.com/go-zookeeper/zk"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/internal/testserver"
)

func TestLostReplies(t *testing.T) {
	t.Parallel()
	// With a root for each, no sweeper has another store's keys to read.
	storetest.LostReplies(t, startOne(t), func(t *testing.T, addr string) backend.Store {
		return storetest.OpenStore(t, "zk://"+addr+"/"+addr)
	})
}

func TestOutages(t *testing.T) {
	t.Parallel()
	server := testserver.StartZooKeeper(t, 1, testserver.Options{}).Servers[0]
	storetest.Outages(t, server, storetest.OpenStore(t, "zk://app:secret@"+server.Addr))
}

func TestNoQuorum(t *testing.T) {
	cluster := testserver.StartZooKeeper(t, 3, testserver.Options{})
	storetest.NoQuorum(t, cluster, "zk://"+cluster.Hosts())
}

// The successor's node has the same path and the same version as the one that was read.
func TestLateWriteSparesARecreatedNode(t *testing.T) {
	t.Parallel()
	ctx, addr := t.Context(), startOne(t)
	proxy := testserver.NewProxy(t, addr)
	slow, fast := storetest.OpenStore(t, "zk://"+proxy.Addr), storetest.OpenStore(t, "zk://"+addr)
	old, successor := []byte("old"), []byte("successor")
	for key, write := range map[string]func(key string) ([]byte, error){
		"swapped": func(key string) ([]byte, error) { return slow.Swap(ctx, key, old, []byte("late"), time.Hour) },
		"deleted": func(key string) ([]byte, error) { return slow.Delete(ctx, key, old) },
	} {
		must(t, errOf(fast.Create(ctx, key, old, time.Hour)))
		recreate := sync.OnceValue(func() error {
			return errors.Join(errOf(fast.Delete(ctx, key, old)), errOf(fast.Create(ctx, key, successor, time.Hour)))
		})
		proxy.FilterRequests(func(_ *testserver.Conn, chunk []byte) []byte {
			if bytes.Contains(chunk, []byte(key+"/")) { // only the write names the guard
				_ = recreate() // checked below
			}
			return chunk
		})
		current, err := write(key)
		if must(t, errors.Join(err, recreate())); !bytes.Equal(current, successor) {
			t.Errorf("the successor's record was %s: %q stands", key, current)
		}
	}
}

func TestSurvivesSessionExpiry(t *testing.T) {
	t.Parallel()
	ctx, addr := t.Context(), startOne(t)
	proxy := testserver.NewProxy(t, addr)
	sessions, greeted := make(chan uint64, 100), sync.Map{}
	proxy.FilterReplies(func(c *testserver.Conn, chunk []byte) []byte {
		if _, again := greeted.LoadOrStore(c, true); !again {
			sessions <- binary.BigEndian.Uint64(chunk[12:]) // 0 means expired
		}
		return chunk
	})
	store := storetest.OpenStore(t, "zk://app:secret@"+proxy.Addr)
	must(t, errOf(store.Create(ctx, "k", []byte("v"), time.Hour)))
	<-sessions

	proxy.FilterRequests(func(c *testserver.Conn, _ []byte) []byte { c.Cut(); return nil })
	time.Sleep(8 * time.Second)
	proxy.FilterRequests(nil)
	testserver.Eventually(t, "a new session", func() error {
		current, err := store.Get(ctx, "k")
		if (err == nil && string(current) != "v") || errors.Is(err, gozk.ErrNoAuth) {
			t.Fatalf("Get = %q, %v", current, err)
		}
		return err
	})
	if <-sessions != 0 {
		t.Error("the session did not expire")
	}
}
