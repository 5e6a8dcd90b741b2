package bench

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/inbox"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

// This file has what the benchmarks of consumers share. A turn reads a whole backlog from its start.

const (
	backlog   = 100_000
	batchSize = 500
)

var payload = make([]byte, 100)

// idAt makes every tenth message a copy of an earlier one, by turns a recent one and an old one.
func idAt(i int) string {
	switch i % 20 {
	case 5:
		i -= 3
	case 15:
		i = i / 40 * 20
	}
	return "order-" + strconv.Itoa(i)
}

func distinctOf(messages int) int { return messages / 10 * 9 }

// A meter times a consumer from its first message to its last, and then stops it.
type meter struct {
	want    int64
	handled atomic.Int64
	begin   func()
	stop    context.CancelFunc

	began, ended time.Time
	cpuAtStart   cpuReading
	cpu          time.Duration
}

// around counts so many messages once handle has succeeded for them.
func (m *meter) around(messages int, handle func() error) error {
	m.begin()
	err := handle()
	if err == nil && m.handled.Add(int64(messages)) == m.want {
		m.ended = time.Now()
		m.cpu = readCPU().since(m.cpuAtStart)
		m.stop()
	}
	return err
}

func (m *meter) count() error { return m.countMany(1) }

func (m *meter) countMany(messages int) error {
	return m.around(messages, func() error { return nil })
}

// A consumer reads a backlog, and has its handlers' runs counted.
type consumer struct {
	name           string
	messages, runs int
	consume        func(ctx context.Context, m *meter) error
}

func (c consumer) turn(b *testing.B) figures {
	ctx, stop := context.WithTimeout(b.Context(), 5*time.Minute)
	defer stop()
	m := &meter{want: int64(c.runs), stop: stop}
	m.begin = sync.OnceFunc(func() {
		m.cpuAtStart = readCPU()
		m.began = time.Now()
	})
	runtime.GC()
	must(b, c.consume(ctx, m))
	if got := m.handled.Load(); got != m.want {
		b.Fatalf("%s handled %d messages, want %d", c.name, got, m.want)
	}
	return figures{perSecond: float64(c.messages) / m.ended.Sub(m.began).Seconds(), cpu: m.cpu / time.Duration(c.messages)}
}

// race gives the consumers turns one after another, and prints medians over the rounds. The first is the yardstick.
func race(b *testing.B, reset func(), consumers ...consumer) {
	if *only != "" {
		consumers = slices.DeleteFunc(consumers, func(c consumer) bool { return c.name != *only })
	}
	turns := make([][]figures, len(consumers))
	for round := range *rounds {
		for i := range consumers {
			i = (i + round) % len(consumers)
			reset()
			turns[i] = append(turns[i], consumers[i].turn(b))
		}
	}
	fmt.Printf("\n%-52s %10s %s\n", b.Name(), "messages/s", ratioColumns)
	for i, c := range consumers {
		fmt.Printf("  %-50s %10.0f %v\n", c.name, median(turns[i], func(f figures) float64 { return f.perSecond }), ratioOf(turns[i], turns[0]))
	}
}

// stores are where handlers write, and where keys are kept.
type stores struct {
	b     *testing.B
	pool  *pgxpool.Pool
	box   *inbox.Inbox[pgx.Tx]
	redis *redis.Client
	guard *dedup.Guard
}

func startStores(b *testing.B) stores {
	pool, err := pgxpool.New(b.Context(), testserver.PostgresAt(testserver.StartPostgres(b, testserver.Options{}).Addr)+"?pool_max_conns=8")
	must(b, err)
	b.Cleanup(pool.Close)
	must(b, errOf(pool.Exec(b.Context(), inbox.Schema()+`CREATE TABLE orders (id text, body bytea)`)))
	client := redis.NewClient(&redis.Options{Addr: testserver.StartRedis(b, testserver.Options{}).Addr})
	b.Cleanup(func() { _ = client.Close() })
	s := stores{b: b, pool: pool, box: inbox.Pgx(pool), redis: client}
	s.guard = s.guardAway(0)
	return s
}

func (s stores) guardAway(delay time.Duration) *dedup.Guard {
	return storetest.Open(s.b, "redis://"+testserver.Away(s.b, s.redis.Options().Addr, delay))
}

func (s stores) reset() {
	must(s.b, errOf(s.pool.Exec(s.b.Context(), `TRUNCATE orders, dedup_inbox`)))
	must(s.b, s.redis.FlushAll(s.b.Context()).Err())
}

// A copier is a pool or a transaction.
type copier interface {
	CopyFrom(ctx context.Context, table pgx.Identifier, columns []string, rows pgx.CopyFromSource) (int64, error)
}

func (s stores) outside(context.Context) copier    { return s.pool }
func (s stores) inside(ctx context.Context) copier { return s.box.Tx(ctx) }

// copying returns a batch handler that writes a row for each message.
func copying[M any](m *meter, to func(context.Context) copier, row func(M) []any) func(context.Context, []M) error {
	return func(ctx context.Context, batch []M) error {
		return m.around(len(batch), func() error {
			return errOf(to(ctx).CopyFrom(ctx, pgx.Identifier{"orders"}, []string{"id", "body"}, pgx.CopyFromSlice(len(batch), func(i int) ([]any, error) { return row(batch[i]), nil })))
		})
	}
}
