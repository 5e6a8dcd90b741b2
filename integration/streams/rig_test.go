package dedupredis_test

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/dedup/dedup"
	_ "github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/integration/brokertest"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/internal/testnet"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/dedupredis"
)

const (
	rigGroup = "billing"

	// forever is a TakeOverAfter that no test outlasts. An entry gets that old only when a test says so.
	forever = time.Hour
	// briefly is a TakeOverAfter for tests that wait for heartbeats.
	briefly = 80 * time.Millisecond
)

// A rig is one test's stream, and the means to consume it and to look into its group.
type rig struct {
	*testing.T
	admin  redis.UniversalClient
	addr   string
	stream string

	// A test may change these before it calls start.
	client        redis.UniversalClient
	deduper       mq.Deduper
	config        dedupredis.Config
	takeOverAfter time.Duration

	tally brokertest.Tally
	log   brokertest.Transcript
}

// everyDelivery runs each delivery, so that a test sees the repeats that a Guard would hide.
type everyDelivery struct{}

func (everyDelivery) Once(ctx context.Context, _ string, fn func(context.Context) error, _ ...dedup.CallOption) (bool, error) {
	return true, fn(ctx)
}

func newRig(t *testing.T, server *testserver.Redis) *rig {
	r := &rig{T: t, admin: server.Admin, addr: server.Addr, stream: t.Name(), deduper: everyDelivery{}, takeOverAfter: forever}
	r.connect(redis.Options{Addr: server.Addr})
	r.config = dedupredis.Config{Name: rigGroup, Backoff: time.Millisecond, Logger: slog.New(slog.NewTextHandler(&r.log, nil))}
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("The consumers logged:\n%.4000s", r.log.String())
		}
	})
	return r
}

// onOneServer runs tests side by side, each with a stream of its own.
func onOneServer(t *testing.T, tests map[string]func(*rig)) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	for name, test := range tests {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(newRig(t, server))
		})
	}
}

func (r *rig) must(err error) {
	r.Helper()
	storetest.Must(r.T, err)
}

func (r *rig) useGuard() { r.deduper = storetest.Open(r.T, "memory://") }

func (r *rig) connect(options redis.Options) {
	client := redis.NewClient(&options)
	r.Cleanup(func() { _ = client.Close() })
	r.client = client
}

func (r *rig) viaProxy() *testserver.Proxy {
	proxy := testserver.NewProxy(r.T, r.addr)
	r.connect(redis.Options{Addr: proxy.Addr})
	return proxy
}

// spy connects through a proxy, and calls saw with the groups of each match of pattern in a request.
// In pattern, a space stands for the boundary between two arguments.
func (r *rig) spy(pattern string, saw func(groups []string)) {
	arguments := regexp.MustCompile(strings.ReplaceAll(pattern, " ", `\r\n\$\d+\r\n`))
	r.viaProxy().FilterRequests(func(_ *testserver.Conn, chunk []byte) []byte {
		for _, match := range arguments.FindAllStringSubmatch(string(chunk), -1) {
			saw(match[1:])
		}
		return chunk
	})
}

// connectAs connects as a new user, who may do all that the rules do not take away.
func (r *rig) connectAs(rules ...any) {
	r.do(append([]any{"acl", "setuser", r.Name(), "on", ">secret", "~*", "+@all"}, rules...)...)
	r.connect(redis.Options{Addr: r.addr, Username: r.Name(), Password: "secret"})
}

func (r *rig) do(command ...any) any {
	r.Helper()
	reply, err := r.admin.Do(r.Context(), command...).Result()
	r.must(err)
	return reply
}

// add adds an entry for each id, with that as its body too, and returns the entries' ids.
func (r *rig) add(ids ...string) []string {
	r.Helper()
	return r.addAnd(func(redis.Pipeliner) {}, ids)
}

// addAnd is add with more commands in the same transaction, which no running consumer can get ahead of.
func (r *rig) addAnd(more func(redis.Pipeliner), ids []string) (entries []string) {
	r.Helper()
	replies, err := r.admin.TxPipelined(r.Context(), func(pipe redis.Pipeliner) error {
		for _, id := range ids {
			pipe.XAdd(r.Context(), &redis.XAddArgs{Stream: r.stream, Values: []string{mq.IDHeader, id, "body", id}})
		}
		more(pipe)
		return nil
	})
	r.must(err)
	for _, reply := range replies[:len(ids)] {
		entries = append(entries, reply.(*redis.StringCmd).Val())
	}
	return entries
}

func (r *rig) createGroup() { r.do("xgroup", "create", r.stream, rigGroup, "0", "mkstream") }

// addPending adds entries that another consumer has read, and has left idle for that long.
func (r *rig) addPending(owner string, idle time.Duration, ids ...string) []string {
	r.Helper()
	entries := r.addAnd(func(pipe redis.Pipeliner) {
		pipe.XReadGroup(r.Context(), &redis.XReadGroupArgs{Group: rigGroup, Consumer: owner, Streams: []string{r.stream, ">"}, Block: -1})
	}, ids)
	if idle > 0 {
		r.assign(owner, idle, entries...)
	}
	return entries
}

func (r *rig) assign(owner string, idle time.Duration, entries ...string) {
	r.Helper()
	command := []any{"xclaim", r.stream, rigGroup, owner, 0}
	for _, entry := range entries {
		command = append(command, entry)
	}
	r.do(append(command, "idle", idle.Milliseconds(), "justid")...)
}

func (r *rig) pending() []redis.XPendingExt {
	r.Helper()
	rows, err := r.admin.XPendingExt(r.Context(), &redis.XPendingExtArgs{Stream: r.stream, Group: rigGroup, Start: "-", End: "+", Count: 10_000}).Result()
	r.must(err)
	return rows
}

func (r *rig) awaitPending(count int) (rows []redis.XPendingExt) {
	r.Helper()
	r.await(fmt.Sprint(count, " pending entries"), func() bool {
		rows = r.pending()
		return len(rows) == count
	})
	return rows
}

// consumers returns the names in the group, sorted.
func (r *rig) consumers() (names []string) {
	r.Helper()
	for _, row := range r.do("xinfo", "consumers", r.stream, rigGroup).([]any) {
		names = append(names, row.([]any)[1].(string))
	}
	slices.Sort(names)
	return names
}

// awaitHeartbeat returns once a whole heartbeat has begun and ended. It needs an entry that the consumer holds.
func (r *rig) awaitHeartbeat(held redis.XPendingExt) {
	r.Helper()
	for range 3 {
		r.assign(held.Consumer, forever, held.ID)
		r.await("a heartbeat", func() bool {
			return slices.ContainsFunc(r.pending(), func(row redis.XPendingExt) bool { return row.ID == held.ID && row.Idle < forever })
		})
	}
}

func (r *rig) await(what string, condition func() bool) {
	r.Helper()
	testserver.Eventually(r.T, what, func() error {
		if !condition() {
			return fmt.Errorf("no sign of %s", what)
		}
		return nil
	})
}

func (r *rig) awaitLog(part string) {
	r.Helper()
	r.await("the log line "+part, func() bool { return strings.Contains(r.log.String(), part) })
}

// count is a handler that counts each body.
func (r *rig) count(ctx context.Context, entry redis.XMessage) error {
	return r.tally.Add(ctx, entry.Values["body"].(string))
}

// stall is a handler that keeps each entry with the consumer until that stops.
func (r *rig) stall(ctx context.Context, entry redis.XMessage) error {
	_ = r.count(ctx, entry)
	return mq.RetryAfter(fmt.Errorf("entry %s must wait", entry.ID), forever)
}

func (r *rig) consumer(handle func(context.Context, redis.XMessage) error) func(context.Context) error {
	deduper, client, config, after := r.deduper, r.client, r.config, r.takeOverAfter
	return func(ctx context.Context) error {
		return dedupredis.Consume(ctx, deduper, client, r.stream, handle, config, dedupredis.TakeOverAfter(after))
	}
}

func (r *rig) start(handle func(context.Context, redis.XMessage) error) (stop func()) {
	return brokertest.Background(r.T, r.consumer(handle))
}

// startToFail starts a consumer, and returns a function that waits for it to fail with that in its error.
func (r *rig) startToFail(handle func(context.Context, redis.XMessage) error) (wantError func(part string)) {
	ctx, cancel := context.WithTimeout(r.Context(), testnet.Patience)
	r.Cleanup(cancel)
	result, consume := make(chan error, 1), r.consumer(handle)
	go func() { result <- consume(ctx) }()
	return func(part string) {
		r.Helper()
		if err := <-result; err == nil || !strings.Contains(err.Error(), part) {
			r.Errorf("Consume = %v, want an error with %q", err, part)
		}
	}
}

func (r *rig) useDeadLetters() {
	r.config.DeadLetter = dedupredis.DeadLetterTo(r.admin, r.stream+".dead")
}

func (r *rig) letters() []redis.XMessage {
	r.Helper()
	letters, err := r.admin.XRange(r.Context(), r.stream+".dead", "-", "+").Result()
	r.must(err)
	return letters
}

// onlyLetter returns the fields of the one dead letter that there must be.
func (r *rig) onlyLetter() map[string]any {
	r.Helper()
	letters := r.letters()
	if len(letters) != 1 {
		r.Fatalf("the dead letters are %v, want one", letters)
	}
	return letters[0].Values
}

// cutOnce returns a filter that cuts the connection in place of the first chunk with that text.
// before runs first. cut reports whether it has happened.
func cutOnce(text string, before func()) (_ testserver.Filter, cut func() bool) {
	var done atomic.Bool
	return func(conn *testserver.Conn, chunk []byte) []byte {
		if !bytes.Contains(chunk, []byte(text)) || done.Swap(true) {
			return chunk
		}
		before()
		conn.Cut()
		return nil
	}, done.Load
}
