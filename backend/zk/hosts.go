package zk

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
