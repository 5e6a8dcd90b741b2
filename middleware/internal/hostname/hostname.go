// Package hostname says when two requests have gone to different hosts.
package hostname

import (
	"net/netip"
	"net/url"
	"strings"
)

// Of returns the name in a Host header or an :authority, without its port, case or final dot.
// It is empty for an IP address, which may be that of any host.
func Of(authority string) string {
	name := (&url.URL{Host: authority}).Hostname()
	if _, err := netip.ParseAddr(name); err == nil {
		return ""
	}
	return strings.ToLower(strings.TrimSuffix(name, "."))
}
