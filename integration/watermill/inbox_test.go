package watermill_test

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/inbox"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/dedupwatermill"
)

type database struct {
	url  string
	pool *pgxpool.Pool
}

func startDatabase(t *testing.T) database {
	url := testserver.PostgresAt(testserver.StartPostgres(t, testserver.Options{}).Addr)
	pool, err := pgxpool.New(t.Context(), url)
	must(t, err)
	t.Cleanup(pool.Close)
	must(t, errOf(pool.Exec(t.Context(), inbox.Schema())))
	must(t, errOf(pool.Exec(t.Context(), `CREATE TABLE effects (id text); CREATE TABLE checked_at_commit (n int UNIQUE INITIALLY DEFERRED)`)))
	return database{url, pool}
}

func addEffect(box *inbox.Inbox[pgx.Tx], order *message.Message) error {
	ctx := order.Context()
	return errOf(box.Tx(ctx).Exec(ctx, `INSERT INTO effects VALUES ($1)`, order.UUID))
}

// effects returns the ids that are committed, sorted.
func (db database) effects(t *testing.T) []string {
	rows, _ := db.pool.Query(t.Context(), `SELECT id FROM effects ORDER BY id`) // CollectRows returns the error.
	ids, err := pgx.CollectRows(rows, pgx.RowTo[string])
	must(t, err)
	return ids
}

// onlyOnce is a wrapper that passes on nothing but Once.
type onlyOnce struct{ mq.Deduper }

// serve runs a router on gochannel. deliver sends an order, and returns the error that the middleware has given for it.
func serve(t *testing.T, deduper mq.Deduper, handler message.HandlerFunc) (deliver func() error) {
	broker := gochannel.NewGoChannel(gochannel.Config{}, nil)
	errs := make(chan error)
	report := func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			outputs, err := next(msg)
			if len(outputs) > 0 {
				t.Error("an output has left an inbox")
			}
			errs <- err
			return nil, nil
		}
	}
	router := message.NewDefaultRouter(nil)
	router.AddMiddleware(report, middleware.Recoverer, dedupwatermill.Middleware(deduper, t.Name()))
	router.AddHandler("charge", "orders", broker, "receipts", broker, handler)
	ended := make(chan error, 1)
	go func() { ended <- router.Run(context.Background()) }()
	<-router.Running()
	t.Cleanup(func() { must(t, errors.Join(router.Close(), <-ended)) })
	return func() error {
		must(t, broker.Publish("orders", message.NewMessage(t.Name(), nil)))
		return <-errs
	}
}

func TestInbox(t *testing.T) {
	db := startDatabase(t)
	box := inbox.Pgx(db.pool)
	type outputs = []*message.Message
	receipt := outputs{message.NewMessage("r1", nil)}
	declined := dedup.Final("declined", errors.New("no funds"))
	execute := func(sql string) message.HandlerFunc {
		return func(msg *message.Message) (outputs, error) {
			return nil, errOf(box.Tx(msg.Context()).Exec(msg.Context(), sql))
		}
	}
	is := func(want error) func(error) bool { return func(err error) bool { return errors.Is(err, want) } }

	tests := map[string]struct {
		firstRun   message.HandlerFunc // after its effect; later runs succeed
		isExpected func(error) bool    // of the first delivery
		runs       int
	}{
		"an output is refused": {func(*message.Message) (outputs, error) { return receipt, nil }, is(dedup.ErrInvalid), 2},
		"a final error fails":  {func(*message.Message) (outputs, error) { return receipt, declined }, is(declined), 2},
		"a refused commit fails": {
			execute(`INSERT INTO checked_at_commit VALUES (1), (1)`), is(dedup.ErrUnknownOutcome), 2,
		},
		"a lost connection is no failure": {execute(`SELECT pg_terminate_backend(pg_backend_pid())`), is(nil), 2},
		"a panic fails": {
			func(*message.Message) (outputs, error) { panic("oops") },
			func(err error) bool { return errors.As(err, new(middleware.RecoveredPanicError)) }, 2,
		},
		"the handler's own Ack does not cancel the commit": {
			func(msg *message.Message) (outputs, error) {
				msg.Ack()
				<-msg.Context().Done()
				return nil, nil
			}, is(nil), 1,
		},
	}
	for kind, deduper := range map[string]mq.Deduper{"bare": box, "wrapped": onlyOnce{box}} {
		for name, test := range tests {
			t.Run(kind+"/"+name, func(t *testing.T) {
				t.Parallel()
				runs := 0
				deliver := serve(t, deduper, func(msg *message.Message) (outputs, error) {
					runs++
					if err := addEffect(box, msg); err != nil || runs > 1 {
						return nil, err
					}
					return test.firstRun(msg)
				})
				if err := deliver(); !test.isExpected(err) {
					t.Errorf("the first delivery has the error %v", err)
				}
				must(t, deliver())
				must(t, deliver())
				effects := slices.DeleteFunc(db.effects(t), func(id string) bool { return id != t.Name() })
				if len(effects) != 1 || runs != test.runs {
					t.Errorf("%d runs had %d effects, want %d runs and one effect", runs, len(effects), test.runs)
				}
			})
		}
	}
}
