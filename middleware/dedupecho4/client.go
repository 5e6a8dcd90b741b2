package dedupecho4

import (
	"bufio"
	"net"
	"net/http"
)

// A client is the writer that deduphttp answers to. It can do what an echo.Response can.
type client struct{ http.ResponseWriter }

func (c *client) Flush() {
	_ = http.NewResponseController(c.ResponseWriter).Flush() // Echo's Flush has no error to return
}

func (c *client) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return http.NewResponseController(c.ResponseWriter).Hijack()
}

func (c *client) Unwrap() http.ResponseWriter { return c.ResponseWriter }
