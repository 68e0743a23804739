# Three quorumd servers on Hetzner Cloud. This has not been run on a real cloud; see README.md.

terraform {
  required_version = ">= 1.6"
  required_providers {
    hcloud = {
      source  = "hetznercloud/hcloud"
      version = "~> 1.52"
    }
  }
}

variable "name" {
  description = "The name given to `quorumd gen config`. It is also the network's name and the `cluster` label."
  type        = string
}

variable "image" {
  description = "The snapshot ID that import-snapshot printed."
  type        = string
}

variable "user_data_file" {
  type    = string
  default = "user-data"
}

variable "server_type" {
  description = "A type of the snapshot's architecture, such as cax11 for arm64, whose disk is at least as large."
  type        = string
  default     = "cx23"
}

variable "location" {
  type    = string
  default = "fsn1"
}

variable "network_zone" {
  description = "The zone that the location is in."
  type        = string
  default     = "eu-central"
}

variable "load_balancer" {
  description = "Whether to rent a load balancer for the Kubernetes API. Hetzner bills it by the hour."
  type        = bool
  default     = true
}

locals {
  size   = 3
  subnet = "10.0.1.0/24"
  # A replacement gets its predecessor's address, so it takes that member's place without waiting for replaceAfter.
  addresses = [for index in range(local.size) : cidrhost(local.subnet, 11 + index)]
  # Fixed, so that the config can name it before anything exists.
  api_address = cidrhost(local.subnet, 254)
  api_port    = 6443
}

resource "hcloud_network" "cluster" {
  name     = var.name
  ip_range = "10.0.0.0/16"

  # On the servers this would also forbid -replace. Here it stops a plain `destroy`, and lets a roll through.
  lifecycle {
    prevent_destroy = true
  }
}

resource "hcloud_network_subnet" "nodes" {
  network_id   = hcloud_network.cluster.id
  type         = "cloud"
  network_zone = var.network_zone
  ip_range     = local.subnet

  lifecycle {
    prevent_destroy = true
  }
}

# With no rules, the public interface accepts no connection and may open any. The private network is not filtered.
resource "hcloud_firewall" "closed" {
  name = var.name
}

resource "hcloud_placement_group" "spread" {
  name = var.name
  type = "spread"
}

resource "hcloud_server" "node" {
  count = local.size

  name                     = "${var.name}-${count.index}"
  labels                   = { cluster = var.name }
  image                    = var.image
  user_data                = sensitive(file(var.user_data_file))
  server_type              = var.server_type
  location                 = var.location
  placement_group_id       = hcloud_placement_group.spread.id
  firewall_ids             = [hcloud_firewall.closed.id]
  shutdown_before_deletion = true

  # Discovery reaches the API through this interface.
  public_net {
    ipv4_enabled = true
    ipv6_enabled = true
  }

  network {
    network_id = hcloud_network.cluster.id
    ip         = local.addresses[count.index]
    alias_ips  = [] # Left out, it makes some providers detach the network on every apply.
  }

  depends_on = [hcloud_network_subnet.nodes]

  # A change to any of these would recreate or stop all the servers together. It reaches one through -replace instead.
  lifecycle {
    ignore_changes = [image, user_data, server_type, location, placement_group_id]
  }
}

# The control-plane endpoint. No server depends on it.

resource "hcloud_load_balancer" "api" {
  count = var.load_balancer ? 1 : 0

  name               = "${var.name}-api"
  load_balancer_type = "lb11"
  location           = var.location

  # Moving it would recreate it, and it serves the whole network zone from where it is.
  lifecycle {
    ignore_changes = [location]
  }
}

resource "hcloud_load_balancer_network" "api" {
  count = var.load_balancer ? 1 : 0

  load_balancer_id = hcloud_load_balancer.api[0].id
  subnet_id        = hcloud_network_subnet.nodes.id
  ip               = local.api_address
  # Hetzner's firewalls do not cover load balancers.
  enable_public_interface = false
}

resource "hcloud_load_balancer_target" "nodes" {
  count = var.load_balancer ? 1 : 0

  load_balancer_id = hcloud_load_balancer.api[0].id
  type             = "label_selector"
  label_selector   = "cluster=${var.name}"
  use_private_ip   = true

  depends_on = [hcloud_load_balancer_network.api]
}

# Add no service on 2379, 2380 or 50000. Agents probe those ports of the endpoint, and a listener on etcd's vetoes founding.
resource "hcloud_load_balancer_service" "api" {
  count = var.load_balancer ? 1 : 0

  load_balancer_id = hcloud_load_balancer.api[0].id
  protocol         = "tcp"
  listen_port      = local.api_port
  destination_port = local.api_port

  # An API server without anonymous access would fail an HTTP check.
  health_check {
    protocol = "tcp"
    port     = local.api_port
    interval = 10
    timeout  = 5
    retries  = 2
  }

  # The port opens only once the public interface is off.
  depends_on = [hcloud_load_balancer_network.api]
}

output "endpoint" {
  description = "For `cluster.controlPlane.endpoint`. It is null without the load balancer."
  value       = var.load_balancer ? "https://${local.api_address}:${local.api_port}" : null
}

output "nodes" {
  description = "For `quorumd status --nodes`."
  value       = join(",", local.addresses)
}
