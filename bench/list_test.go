package bench

import (
	"bytes"
	"flag"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/record"
	"github.com/dedup/dedup/internal/storetest"
)

var manyFinished = flag.Int("finished", 1_000_000, "the larger number of finished records among which BenchmarkList lists")

const (
	openTasks   = 100
	fewFinished = 1000
	// tasksPerLook is how many tasks come and go between two looks of a Resume, at 200 tasks a second.
	tasksPerLook = 1000
)

var (
	taskList   = record.PrefixOf("shop").TaskList()
	taskPrefix = record.PrefixOf("shop").TaskPrefix("payment")
	openValue  = bytes.Repeat([]byte("o"), 100)
	doneValue  = bytes.Repeat([]byte("d"), 150)
)

// BenchmarkList lists the open records of a list that has few finished ones, and of one that has many. Each is on a
// server of its own, and they take turns, so that both meet the same noise.
func BenchmarkList(b *testing.B) {
	for _, store := range []struct {
		name  string
		start func(*testing.B) (url string)
	}{
		{"Memory", func(*testing.B) string {
			return fmt.Sprint("memory://?max_entries=", openTasks+max(fewFinished, *manyFinished))
		}},
		{"Redis", func(b *testing.B) string { return "redis://" + testserver.StartRedis(b, testserver.Options{}).Addr }},
		{"Postgres", func(b *testing.B) string {
			return testserver.PostgresAt(testserver.StartPostgres(b, testserver.Options{}).Addr)
		}},
		{"MySQL", func(b *testing.B) string {
			return testserver.MySQLAt(testserver.StartMySQL(b, testserver.Options{}).Addr)
		}},
		{"SQLite", func(b *testing.B) string { return storetest.SQLiteURL(b) }},
		{"Etcd", func(b *testing.B) string {
			roomy := testserver.Options{Config: []string{"--quota-backend-bytes=8000000000"}}
			return "etcd://" + testserver.StartEtcd(b, 1, roomy).Hosts()
		}},
		{"ZooKeeper", func(b *testing.B) string {
			b.Setenv("_JAVA_OPTIONS", "-Xmx3g") // a million nodes outgrow a test server's heap; this reaches only a local one
			return "zk://" + testserver.StartZooKeeper(b, 1, testserver.Options{}).Hosts()
		}},
	} {
		b.Run(store.name, func(b *testing.B) {
			few, many := storetest.OpenStore(b, store.start(b)), storetest.OpenStore(b, store.start(b))
			began := time.Now()
			fillWithTasks(b, few, fewFinished)
			fillWithTasks(b, many, *manyFinished)
			filled := time.Since(began)

			compareLists(b, few, many) // warms both servers up
			amongFew, amongMany := compareLists(b, few, many)
			fmt.Printf("%-9s lists %d open records in %v among %d finished, and in %v among %d: ratio %.2f (filled in %v)\n",
				store.name, openTasks, amongFew, fewFinished, amongMany, *manyFinished,
				float64(amongMany)/float64(amongFew), filled.Round(time.Second))
		})
	}
}

// fillWithTasks has each finished record enter the list and leave it, through the store. A bulk load would be
// faster, but would lack what such records leave behind, as in an index. Nothing is vacuumed or compacted by hand.
func fillWithTasks(b *testing.B, store backend.Store, finished int) {
	ctx := b.Context()
	storetest.InBulk(b, openTasks, func(i int) error {
		return errOf(store.Create(ctx, taskPrefix.Key(fmt.Sprint("open ", i)), openValue, backend.Forever))
	})
	for done := 0; done < finished; done += tasksPerLook {
		storetest.InBulk(b, min(tasksPerLook, finished-done), func(i int) error {
			key := taskPrefix.Key(fmt.Sprint(done + i))
			if _, err := store.Create(ctx, key, openValue, backend.Forever); err != nil {
				return err
			}
			return errOf(store.Swap(ctx, key, openValue, doneValue, 24*time.Hour))
		})
		timeList(b, store)
	}
}

// compareLists returns the median time of each store.
func compareLists(b *testing.B, few, many backend.Store) (amongFew, amongMany time.Duration) {
	const turns = 501
	var fewTimes, manyTimes []time.Duration
	for range turns {
		fewTimes = append(fewTimes, timeList(b, few))
		manyTimes = append(manyTimes, timeList(b, many))
	}
	slices.Sort(fewTimes)
	slices.Sort(manyTimes)
	return fewTimes[turns/2], manyTimes[turns/2]
}

func timeList(b *testing.B, store backend.Store) time.Duration {
	began := time.Now()
	keys := storetest.Listed(b, store, taskList)
	took := time.Since(began)
	if len(keys) != openTasks {
		b.Fatalf("the list has %d keys, want %d", len(keys), openTasks)
	}
	return took
}
