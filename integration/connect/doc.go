// Package connect tests dedupconnect beside dedupgrpc, which its own module must not import, and a real client of Connect against deduphttp.
package connect
