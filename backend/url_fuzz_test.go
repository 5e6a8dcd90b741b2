package backend_test

import (
	"errors"
	"net"
	"net/url"
	"strings"
	"testing"

	"github.com/dedup/dedup/backend"
)

// A URL is refused without being quoted, or gives addresses that can be dialled. Any password can be written.
func FuzzParseURL(f *testing.F) {
	for _, seed := range []string{
		"memory://", "redis://:SECRET@h:1/0?a=b&a=b", "zk://h1, [::1]:2181/a/b/", "etcd://u:SECRET/x@h", "redis://SECRET:h", "x://[::1", "x://h?%SECRET=%", "x://[:]",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if u, err := backend.ParseURL(text); err != nil {
			if !errors.Is(err, backend.ErrInvalid) || strings.Contains(err.Error(), "SECRET") {
				t.Errorf("ParseURL(%q): %v", text, err)
			}
		} else if addrs, err := u.Addrs(1); err == nil {
			for _, addr := range addrs {
				if host, port, err := net.SplitHostPort(addr); host == "" || port == "" || err != nil {
					t.Errorf("%q has the address %q", text, addr)
				}
			}
		}
		escaped := strings.ReplaceAll(url.QueryEscape(text), "+", "%20")
		if u, err := backend.ParseURL("x://u:" + escaped + "@h?p=" + escaped); err != nil || u.Password != text || u.Params["p"] != text {
			t.Errorf("with the password %q: %+v, %v", text, u, err)
		}
	})
}
