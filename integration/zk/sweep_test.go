package zk_test

import (
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	gozk "github.com/go-zookeeper/zk"

	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

const shards = 256

// plantExpired gives each shard so many records with a TTL of 1 ms.
func plantExpired(t *testing.T, conn *gozk.Conn, perShard int) {
	const guard, data = "6161616161616161", "\x01" + "aaaaaaaa" + "\x00\x00\x00\x00\x00\x00\x00\x01" + "v"
	anyone := gozk.WorldACL(gozk.PermAll)
	must(t, errOf(conn.Create("/dedup", nil, 0, anyone)))
	for shard := range shards {
		parent := fmt.Sprintf("/dedup/%02x", shard)
		ops := []any{&gozk.CreateRequest{Path: parent, Acl: anyone}}
		for i := range perShard {
			path := parent + "/expired" + strconv.Itoa(i)
			ops = append(ops,
				&gozk.CreateRequest{Path: path, Data: []byte(data), Acl: anyone},
				&gozk.CreateRequest{Path: path + "/" + guard, Acl: anyone})
		}
		must(t, errOf(conn.Multi(ops...)))
	}
}

func countRecords(t *testing.T, conn *gozk.Conn) int {
	var records atomic.Int32
	var wg sync.WaitGroup
	for shard := range shards {
		wg.Go(func() {
			_, stat, err := conn.Exists(fmt.Sprintf("/dedup/%02x", shard))
			if err != nil {
				t.Error(err)
				return
			}
			records.Add(stat.NumChildren)
		})
	}
	wg.Wait()
	return int(records.Load())
}

// This compares two counts, and so holds at any speed.
func TestCallersCannotOutrunASweeperThatIsBehind(t *testing.T) {
	const perShard, callers, newRecords = 256, 1000, 10_000
	addr := startOne(t)
	ctx, conn := t.Context(), connect(t, addr)
	plantExpired(t, conn, perShard)
	store := storetest.OpenStore(t, "zk://"+addr)
	var before int
	testserver.Eventually(t, "the sweeper to see the backlog", func() error {
		before = countRecords(t, conn)
		if before > (shards-8)*perShard {
			return fmt.Errorf("%d records are left", before)
		}
		return nil
	})

	forEachKey := func(call func(key string) ([]byte, error)) {
		var next atomic.Int32
		var wg sync.WaitGroup
		for range callers {
			wg.Go(func() {
				for i := next.Add(1); i <= newRecords; i = next.Add(1) {
					if current, err := call(fmt.Sprint("new", i)); string(current) != "v" {
						t.Errorf("record %d is %q, %v", i, current, err)
						return
					}
				}
			})
		}
		wg.Wait()
	}
	forEachKey(func(key string) ([]byte, error) { return store.Create(ctx, key, []byte("v"), time.Hour) })
	after := countRecords(t, conn)
	t.Logf("%d records became %d", before, after)
	if after > max(before, newRecords) {
		t.Error("the callers added more than the sweeper removed")
	}
	forEachKey(func(key string) ([]byte, error) { return store.Get(ctx, key) })
}
