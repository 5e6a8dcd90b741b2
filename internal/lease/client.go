package lease

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/dispatch"
)

// Package dedup exports these two, and says what they mean.
var (
	ErrLost        = errors.New("dedup: lease lost")
	ErrUnavailable = errors.New("dedup: store unavailable")
)

var errClosed = Unavailable(fmt.Errorf("the Guard is %w", backend.ErrClosed))

// Unavailable returns an [ErrUnavailable] that wraps cause.
func Unavailable(cause error) error { return &unavailable{ErrUnavailable, cause} }

// unavailable formats its text only on demand, since under overload most calls end with one.
type unavailable [2]error

func (u *unavailable) Error() string   { return u[0].Error() + ": " + u[1].Error() }
func (u *unavailable) Unwrap() []error { return u[:] }

// Config configures a [Client]. Every field is required.
type Config struct {
	// Timeout limits one store operation, retries included.
	Timeout time.Duration
	Logger  *slog.Logger

	// OnLost hears of running work that has lost its lease.
	OnLost func(ctx context.Context, start time.Time, cause error)
	// OnOverdue hears of work that was cancelled at MaxRun, and keeps its lease.
	OnOverdue func(ctx context.Context, start time.Time, cause error)
	// OnLateRecord hears how a recording ended that went on after its call had returned.
	OnLateRecord func(ctx context.Context, start time.Time, err error)
	// OnFence hears of each call of [Lease.Fence], whose caller has only a context.
	OnFence func(ctx context.Context, start time.Time, err error)
}

// A Client makes calls to one store, and holds leases in it. During a move its leases are also
// held in the previous store. It is safe for concurrent use.
type Client struct {
	config    Config
	queue     *dispatch.Queue
	ownsQueue bool

	previous   *Client   // nil unless there is a move
	stores     []*Client // previous, if there is one, and this
	isPrevious bool

	backlog backlog
	// The clients of a move share these.
	life    *lifecycle
	dormant *dormant
	watches *watches
}

// NewClient returns a client that must be closed. previous is nil unless there is a move.
func NewClient(store, previous backend.Store, config Config) *Client {
	c := &Client{config: config, life: newLifecycle(), dormant: new(dormant), watches: new(watches)}
	c.queue, c.ownsQueue = dispatch.For(store)
	if previous != nil {
		p := &Client{config: config, isPrevious: true, life: c.life, dormant: c.dormant, watches: c.watches}
		p.queue, p.ownsQueue = dispatch.For(previous)
		c.previous, c.stores = p, []*Client{p}
	}
	c.stores = append(c.stores, c)
	return c
}

// Admit runs call unless the client is closed. Close gives it time to finish.
func (c *Client) Admit(call func() error) error {
	open := c.life.calls.enter()
	defer c.life.calls.leave()
	if !open {
		return errClosed
	}
	return call()
}

// Err returns an error once Close has begun, after which no work may start.
func (c *Client) Err() error {
	select {
	case <-c.life.closing:
		return errClosed
	default:
		return nil
	}
}

// minStoreClose is the least time that a store gets to close. ZooKeeper's client may take
// a second on a healthy server, which is no failure, however short the timeout is.
const minStoreClose = 3 * time.Second

// Close cancels running work, and waits twice: first for calls and their records, and then
// for closeStore and the client's goroutines. Later calls of Close return what the first did.
func (c *Client) Close(closeStore func() error) error {
	life := c.life
	life.closeOnce.Do(func() {
		life.calls.shut()
		close(life.closing)
		c.dormant.wakeAll()
		life.calls.wait(c.config.Timeout)
		life.abort(errClosed)
		for _, each := range c.stores {
			if each.ownsQueue {
				each.queue.Close()
				life.spawn(each.queue.Wait)
			}
		}

		closed := make(chan error, 1)
		life.spawn(func() { closed <- closeStore() })
		life.goroutines.shut()
		limit := max(c.config.Timeout, minStoreClose)
		life.goroutines.wait(limit) // at once, unless a store or an observer blocks
		select {
		case life.closeErr = <-closed:
		default:
			life.closeErr = Unavailable(fmt.Errorf("the store was still closing after %v", limit))
		}
	})
	return life.closeErr
}
