package testnet

import (
	"context"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"testing"
)

// A Proxy relays TCP connections to a server, and lets a test interfere.
type Proxy struct {
	Addr string
	Port int

	requests, replies atomic.Pointer[Filter]
}

// A Filter sees each chunk that goes one way, and returns what to pass on.
// It may block, to delay the chunk and all after it.
type Filter func(c *Conn, chunk []byte) []byte

// A Conn is one relayed connection.
type Conn struct {
	ctx    context.Context
	cut    context.CancelFunc
	isLast atomic.Bool // it is cut after the chunk that is passing
}

// Cut closes both sides.
func (c *Conn) Cut() { c.cut() }

// Context ends when the connection does.
func (c *Conn) Context() context.Context { return c.ctx }

// NewProxy starts a proxy that passes everything on to target.
func NewProxy(t testing.TB, target string) *Proxy {
	t.Helper()
	p := &Proxy{Port: ReservePort(t)}
	p.Addr = addr(p.Port)
	listener, err := net.Listen("tcp", p.Addr)
	must(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	t.Cleanup(func() {
		cancel()
		_ = listener.Close()
		wg.Wait()
	})
	wg.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			wg.Go(func() { p.relay(ctx, client, target) })
		}
	})
	return p
}

// FilterRequests sets the filter for what clients send; nil removes it.
func (p *Proxy) FilterRequests(f Filter) { p.requests.Store(&f) }

// FilterReplies sets the filter for what the server sends; nil removes it.
func (p *Proxy) FilterReplies(f Filter) { p.replies.Store(&f) }

// CutAtRandom cuts a connection at this share of all chunks, in either direction: before the chunk, inside it, or after it.
func (p *Proxy) CutAtRandom(dice *rand.Rand, share float64) (cuts *atomic.Int64) {
	var mu sync.Mutex
	cuts = new(atomic.Int64)
	cut := func(c *Conn, chunk []byte) []byte {
		mu.Lock()
		defer mu.Unlock()
		if dice.Float64() >= share {
			return chunk
		}
		cuts.Add(1)
		c.isLast.Store(true)
		return chunk[:[]int{0, dice.IntN(len(chunk)), len(chunk)}[dice.IntN(3)]]
	}
	p.FilterRequests(cut)
	p.FilterReplies(cut)
	return cuts
}

func (p *Proxy) relay(ctx context.Context, client net.Conn, target string) {
	defer client.Close()
	server, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	c := &Conn{}
	c.ctx, c.cut = context.WithCancel(ctx)
	var wg sync.WaitGroup
	wg.Go(func() { c.pump(server, client, &p.requests) })
	wg.Go(func() { c.pump(client, server, &p.replies) })
	<-c.ctx.Done()
	_, _ = client.Close(), server.Close()
	wg.Wait()
}

func (c *Conn) pump(to, from net.Conn, filter *atomic.Pointer[Filter]) {
	defer c.cut()
	buffer := make([]byte, 32<<10)
	for {
		n, err := from.Read(buffer)
		if err != nil {
			return
		}
		chunk := buffer[:n]
		if f := filter.Load(); f != nil && *f != nil {
			chunk = (*f)(c, chunk)
		}
		if _, err := to.Write(chunk); err != nil || c.isLast.Load() {
			return
		}
	}
}
