package brokertest

import (
	"bytes"
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"os"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"go.uber.org/goleak"

	"github.com/dedup/dedup"
	_ "github.com/dedup/dedup/backend/redis" // for the URL
	"github.com/dedup/dedup/inbox"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/mq"
)

// This file has the consumer process that gets killed.

const (
	childVariable = "DEDUP_TEST_CONSUMER"

	workTime     = 10 * time.Millisecond  // after the effect, where a kill does the most harm
	slowWorkTime = 200 * time.Millisecond // so that no work which runs beside a killer is done
	concurrency  = 8
	maxBatch     = 10 // small, so that the work lasts for all the kills
)

// A childConfig is what a consumer process is to do.
type childConfig struct {
	way
	Addr, Topic, StoreURL string

	// HasKiller makes the work slow, and KillerStrikes has the handler wait for its kill when it gets killerID.
	HasKiller, KillerStrikes bool
}

// Main runs a package's tests, or a consumer process for one of them. leaks names the goroutines that may outlive the tests.
func Main[M any](m *testing.M, adapter Adapter[M], leaks ...goleak.Option) {
	text, isChild := os.LookupEnv(childVariable)
	if !isChild {
		storetest.Main(m, leaks...)
		return
	}
	var e childConfig
	err := json.Unmarshal([]byte(text), &e)
	if err == nil {
		err = adapter.runChild(e)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// A line is what a consumer process prints when something has happened to a message.
type line struct {
	Event event
	ID    string // empty for a Guard's events in a batch, since they have no keys
	Call  int64  // numbers the handler's calls
	At    int64
}

type event string

const (
	metKiller  event = "is about to kill its process"
	deadLetter event = "is a dead letter"
	hadEffect  event = "had its effect"
	recorded   event = "is recorded"
	reported   event = "is reported as not recorded"
)

func say(l line) {
	l.At = time.Now().UnixNano()
	_ = json.NewEncoder(os.Stdout).Encode(l) // the parent has gone if this fails
}

// runChild consumes until its input ends.
func (a Adapter[M]) runChild(e childConfig) error {
	ctx, stop := context.WithCancel(context.Background())
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		stop()
	}()
	deduper, effect, err := openers[e.Deduper](e)
	if err != nil {
		return err
	}
	if guard, ok := deduper.(io.Closer); ok {
		defer guard.Close()
	}

	var calls atomic.Int64
	handle := func(ctx context.Context, batch []M) error {
		if e.KillerStrikes && slices.ContainsFunc(batch, func(m M) bool { return a.Body(m) == killerID }) {
			say(line{Event: metKiller})
			select {}
		}
		if e.HasKiller {
			time.Sleep(slowWorkTime)
		}
		call := calls.Add(1)
		for _, m := range batch {
			if err := effect(ctx, a.Body(m)); err != nil {
				return err
			}
			say(line{Event: hadEffect, ID: a.Body(m), Call: call})
			time.Sleep(workTime)
		}
		return nil
	}
	job := Job[M]{Addr: e.Addr, Topic: e.Topic, Name: Names[0], Deduper: deduper, Config: ConfigOf[M](Names[0], nil), DeadLetters: true}
	job.Config.Concurrency, job.Config.MaxBatch = concurrency, maxBatch
	job.Config.Logger = slog.New(slog.NewTextHandler(deadLetterWatch{}, nil))
	if e.Ordered {
		job.Config.OrderBy = func(m M) string { return keyOf(a.Body(m)) }
	}
	if e.Batches {
		job.HandleBatch = handle
	} else {
		job.Handle = func(ctx context.Context, m M) error { return handle(ctx, []M{m}) }
	}
	return a.Consume(ctx, job)
}

// A deadLetterWatch is a log that tells the parent of each dead letter.
type deadLetterWatch struct{}

func (deadLetterWatch) Write(text []byte) (int, error) {
	if bytes.Contains(text, []byte("became a dead letter")) {
		say(line{Event: deadLetter})
	}
	return len(text), nil
}

type effect func(ctx context.Context, id string) error

var openers = map[deduperKind]func(childConfig) (mq.Deduper, effect, error){
	redisGuard:    openGuard,
	postgresInbox: openPostgresInbox,
	mysqlInbox:    openMySQLInbox,
}

func openMySQLInbox(e childConfig) (mq.Deduper, effect, error) {
	db, err := sql.Open("mysql", e.StoreURL)
	if err != nil {
		return nil, nil, err
	}
	db.SetMaxIdleConns(concurrency)
	box := inbox.MySQL(db)
	return box, func(ctx context.Context, id string) error {
		return storetest.ErrOf(box.Tx(ctx).ExecContext(ctx, `INSERT INTO effects (id) VALUES (?)`, id))
	}, nil
}

func openPostgresInbox(e childConfig) (mq.Deduper, effect, error) {
	pool, err := pgxpool.New(context.Background(), fmt.Sprint(e.StoreURL, "?pool_max_conns=", concurrency))
	if err != nil {
		return nil, nil, err
	}
	box := inbox.Pgx(pool)
	return box, func(ctx context.Context, id string) error {
		return storetest.ErrOf(box.Tx(ctx).Exec(ctx, `INSERT INTO effects (id) VALUES ($1)`, id))
	}, nil
}

// openGuard returns an effect that is only the line which follows it.
func openGuard(e childConfig) (mq.Deduper, effect, error) {
	guard, err := dedup.Open(context.Background(), e.StoreURL+"?lease=3s", dedup.WithLogger(slog.New(slog.DiscardHandler)),
		dedup.WithObserver(func(ctx context.Context, event dedup.Event) {
			if event.Op == dedup.OpDo && event.Outcome == dedup.OutcomeOK {
				say(line{Event: recorded, ID: *labelOf(ctx)})
			} else if event.Outcome == dedup.OutcomeUnrecorded {
				say(line{Event: reported, ID: *labelOf(ctx)})
			}
		}))
	effect := func(ctx context.Context, id string) error {
		*labelOf(ctx) = id
		time.Sleep(rand.N(2 * workTime)) // a kill before the effect is what can lose a message
		return nil
	}
	if e.Batches { // a wrapper would get batches of one
		return guard, effect, err
	}
	return labelled{guard}, effect, err
}

// labelled gives each call a place for its message's id, since events have no keys.
type labelled struct{ *dedup.Guard }

type labelKey struct{}

func (l labelled) Once(ctx context.Context, key string, fn func(context.Context) error, opts ...dedup.CallOption) (bool, error) {
	return l.Guard.Once(context.WithValue(ctx, labelKey{}, new(string)), key, fn, opts...)
}

func labelOf(ctx context.Context) *string {
	if label, ok := ctx.Value(labelKey{}).(*string); ok {
		return label
	}
	return new(string)
}
