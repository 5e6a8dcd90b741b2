package zk

import (
	"context"
	"crypto/tls"
	"net"
	"time"

	"github.com/dedup/dedup/backend/internal/reach"
)

// A dialer makes the client's connections, which it uses one at a time.
type dialer struct {
	config       *tls.Config
	open         context.Context
	hangUp       context.CancelFunc // closes the connection, and refuses more
	dropPrevious context.CancelFunc
}

func newDialer(config *tls.Config) *dialer {
	d := &dialer{config: config, dropPrevious: func() {}}
	d.open, d.hangUp = context.WithCancel(context.Background())
	return d
}

func (d *dialer) dial(_, addr string, _ time.Duration) (net.Conn, error) {
	d.dropPrevious() // the client leaves it open when its session has expired
	dialing, cancel := context.WithTimeout(d.open, sessionTimeout*2/3)
	defer cancel()
	conn, err := reach.Dial(dialing, addr, d.config)
	if err != nil {
		return nil, err
	}
	var inUse context.Context
	inUse, d.dropPrevious = context.WithCancel(d.open)
	context.AfterFunc(inUse, func() { _ = conn.Close() })
	return &impatientConn{Conn: conn}, nil
}

// An impatientConn shortens the wait for the server's greeting. The client would
// give a frozen server ten times its usual patience, while others are healthy.
type impatientConn struct {
	net.Conn
	greeted bool
}

func (c *impatientConn) SetReadDeadline(deadline time.Time) error {
	if !c.greeted {
		c.greeted, deadline = true, time.Now().Add(sessionTimeout*2/3)
	}
	return c.Conn.SetReadDeadline(deadline)
}

// hosts takes the servers in turn, by name. The client's own list resolves them
// once and for all, which misses a server that moves, and defeats TLS.
type hosts struct {
	addrs       []string
	next, tried int
}

func (h *hosts) Init(addrs []string) error { h.addrs = addrs; return nil }
func (h *hosts) Len() int                  { return len(h.addrs) }
func (h *hosts) Connected()                { h.tried = 0 }

// Next asks for a pause after each round without a session.
func (h *hosts) Next() (addr string, pause bool) {
	addr, pause = h.addrs[h.next], h.tried > 0 && h.tried%len(h.addrs) == 0
	h.next, h.tried = (h.next+1)%len(h.addrs), h.tried+1
	return addr, pause
}
