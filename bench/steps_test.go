package bench

import (
	"context"
	"crypto/rand"
	"fmt"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

// A stepLoad is a number of steps, and the size of the result of each.
type stepLoad struct{ steps, size int }

// fullJournal is as many steps as a call may have, with results that nearly use up its room.
var fullJournal = stepLoad{steps: 250, size: 1900}

func (l stepLoad) String() string { return fmt.Sprintf("%dx%dB", l.steps, l.size) }

// results returns a result for each step. They differ and are random, so that no store can compress them.
func (l stepLoad) results() [][]byte {
	results := make([][]byte, l.steps)
	for i := range results {
		results[i] = make([]byte, l.size)
		rand.Read(results[i])
	}
	return results
}

// runSteps makes a step for each of the results, one after another.
func runSteps(ctx context.Context, results [][]byte) error {
	for i, result := range results {
		_, err := dedup.Step(ctx, strconv.Itoa(i), func(context.Context, dedup.StepInfo) ([]byte, error) { return result, nil })
		if err != nil {
			return err
		}
	}
	return nil
}

func stepsInDo(g *dedup.Guard, results [][]byte) call {
	work := func(ctx context.Context) error { return runSteps(ctx, results) }
	return func(ctx context.Context, key string) error { return expect(g.Once(ctx, key, work, dedup.Resumable())) }
}

func stepsInTask(b *testing.B, g *dedup.Guard, results [][]byte) call {
	task, err := dedup.NewTask(g, "steps", func(ctx context.Context, _ string) (bool, error) { return true, runSteps(ctx, results) })
	must(b, err)
	return func(ctx context.Context, key string) error {
		r, err := task.Do(ctx, key, "input")
		return expect(r.Ran, err)
	}
}

// recordForEachStep claims the call, and then claims and records each step under a key of its own.
func (f *redisField) recordForEachStep(results [][]byte) call {
	return func(ctx context.Context, key string) error {
		return f.runAndRecord(ctx, key, nil, func() error {
			for i, result := range results {
				if err := f.runAndRecord(ctx, key+":"+strconv.Itoa(i), result, func() error { return nil }); err != nil {
					return err
				}
			}
			return nil
		})
	}
}

// BenchmarkRedisManySteps shows whether the cost of a step grows with the steps before it.
func BenchmarkRedisManySteps(b *testing.B) {
	for _, load := range []stepLoad{fullJournal, {steps: 250, size: 20}, {steps: 25, size: 1900}, {steps: 10, size: 45_000}} {
		b.Run(load.String(), func(b *testing.B) {
			f, results := onRedis(b), load.results()
			f.mostCallers = 1
			f.add("a record for each step", f.recordForEachStep(results))
			f.add("Resumable", stepsInDo(f.guard, results))
			f.add("Task.Do", stepsInTask(b, f.guard, results))
			f.compare()
		})
	}
}

// BenchmarkStepBytes prints what one call with a full journal moves over the network, and what it makes each store write.
func BenchmarkStepBytes(b *testing.B) {
	b.Run("Redis", func(b *testing.B) {
		printStepBytes(b, testserver.StartRedis(b, testserver.Options{}).Addr, func(addr string) string { return "redis://" + addr }, nil)
	})
	b.Run("etcd", func(b *testing.B) {
		addr := testserver.StartEtcd(b, 1, testserver.Options{}).Hosts()
		client, err := clientv3.New(clientv3.Config{Endpoints: []string{addr}})
		must(b, err)
		defer client.Close()
		printStepBytes(b, addr, func(addr string) string { return "etcd://" + addr }, func() (string, int64) {
			status, err := client.Status(b.Context(), addr)
			must(b, err)
			return "quota", status.DbSize
		})
	})
	b.Run("ZooKeeper", func(b *testing.B) {
		printStepBytes(b, testserver.StartZooKeeper(b, 1, testserver.Options{}).Hosts(), func(addr string) string { return "zk://" + addr }, nil)
	})
	b.Run("PostgreSQL", func(b *testing.B) {
		addr := testserver.StartPostgres(b, testserver.Options{}).Addr
		conn, err := pgx.Connect(b.Context(), testserver.PostgresAt(addr))
		must(b, err)
		defer conn.Close(context.Background())
		printStepBytes(b, addr, testserver.PostgresAt, func() (_ string, size int64) {
			must(b, conn.QueryRow(b.Context(), `SELECT (pg_current_wal_insert_lsn() - '0/0')::bigint`).Scan(&size))
			return "WAL", size
		})
	})
	b.Run("MySQL", func(b *testing.B) {
		printStepBytes(b, testserver.StartMySQL(b, testserver.Options{}).Addr, testserver.MySQLAt, nil)
	})
}

// printStepBytes takes a function that reads how much the server has written so far, and to what, or nil.
func printStepBytes(b *testing.B, addr string, urlOf func(addr string) string, written func() (to string, size int64)) {
	const megabyte = 1e6
	var sent, received atomic.Int64
	counting := func(total *atomic.Int64) testserver.Filter {
		return func(_ *testserver.Conn, chunk []byte) []byte {
			total.Add(int64(len(chunk)))
			return chunk
		}
	}
	proxy := testserver.NewProxy(b, addr)
	g := storetest.Open(b, urlOf(proxy.Addr))
	proxy.FilterRequests(counting(&sent))
	proxy.FilterReplies(counting(&received))
	if written != nil {
		_, before := written()
		defer func() {
			to, after := written()
			b.ReportMetric(float64(after-before)/megabyte, "MB-of-"+to)
		}()
	}
	b.ResetTimer()
	must(b, stepsInDo(g, fullJournal.results())(b.Context(), "order"))
	b.ReportMetric(float64(sent.Load())/megabyte, "MB-sent")
	b.ReportMetric(float64(received.Load())/megabyte, "MB-received")
}
