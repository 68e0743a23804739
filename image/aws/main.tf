# Three quorumd instances in an Auto Scaling group. This has not been run on a real cloud; see README.md.

terraform {
  required_version = ">= 1.6"
  required_providers {
    aws = {
      source  = "hashicorp/aws"
      version = "~> 6.46"
    }
  }
}

provider "aws" {
  region = var.region
}

variable "name" {
  description = "The name given to `quorumd gen config`. It is also the group's name and the `cluster` tag."
  type        = string
}

variable "region" {
  type = string
}

variable "ami" {
  description = "The ID that import-ami printed."
  type        = string
}

variable "bucket" {
  description = "A bucket to create. Its configs/ holds the machine configs, and its snapshots/ the backups."
  type        = string
}

variable "user_data_file" {
  type    = string
  default = "user-data"
}

variable "instance_type" {
  description = "A Nitro type of the AMI's architecture, such as m7g.large for arm64."
  type        = string
  default     = "m6i.large"
}

variable "operator_cidrs" {
  description = "Private ranges that may reach port 50000."
  type        = set(string)
  default     = ["10.0.0.0/16"]
}

variable "client_cidrs" {
  description = "Private ranges that may reach port 2379."
  type        = set(string)
  default     = ["10.0.0.0/16"]
}

variable "load_balancer" {
  description = "Whether to create a load balancer and a private DNS zone for the Kubernetes API. AWS bills both."
  type        = bool
  default     = true
}

variable "api_cidrs" {
  description = "Private ranges that may reach port 6443, if there is a load balancer."
  type        = set(string)
  default     = ["10.0.0.0/16"]
}

data "aws_availability_zones" "all" {
  filter {
    name   = "zone-type"
    values = ["availability-zone"]
  }
}

data "aws_caller_identity" "current" {}

data "aws_partition" "current" {}

locals {
  size = 3
  # Spelled out so that the role can be complete before the group launches anything.
  group_arn = join(":", [
    "arn", data.aws_partition.current.partition, "autoscaling", var.region, data.aws_caller_identity.current.account_id,
    "autoScalingGroup", "*", "autoScalingGroupName/${var.name}",
  ])
  # The load balancer's own name is random. This one can go into the config before anything exists.
  api_host = "api.${replace(lower(var.name), "/[^a-z0-9]+/", "-")}.internal"
  api_port = 6443
}

# The network has no gateway to the internet. Nodes reach AWS through endpoints.

resource "aws_vpc" "cluster" {
  cidr_block           = "10.0.0.0/16"
  enable_dns_hostnames = true
  tags                 = { Name = var.name }
}

resource "aws_subnet" "nodes" {
  count = 3

  vpc_id            = aws_vpc.cluster.id
  cidr_block        = cidrsubnet(aws_vpc.cluster.cidr_block, 8, count.index + 1)
  availability_zone = data.aws_availability_zones.all.names[count.index]

  # A zone that joins the list must not move a subnet.
  lifecycle {
    ignore_changes = [availability_zone]
  }
}

resource "aws_vpc_endpoint" "api" {
  for_each = toset(["ec2", "autoscaling"])

  vpc_id              = aws_vpc.cluster.id
  service_name        = "com.amazonaws.${var.region}.${each.key}"
  vpc_endpoint_type   = "Interface"
  subnet_ids          = aws_subnet.nodes[*].id
  security_group_ids  = [aws_security_group.endpoints.id]
  private_dns_enabled = true
}

resource "aws_vpc_endpoint" "s3" {
  vpc_id            = aws_vpc.cluster.id
  service_name      = "com.amazonaws.${var.region}.s3"
  vpc_endpoint_type = "Gateway"
  route_table_ids   = [aws_vpc.cluster.main_route_table_id]
}

resource "aws_security_group" "endpoints" {
  name   = "${var.name}-endpoints"
  vpc_id = aws_vpc.cluster.id

  # Private DNS sends every host in the VPC here, an operator's too.
  ingress {
    protocol    = "tcp"
    from_port   = 443
    to_port     = 443
    cidr_blocks = [aws_vpc.cluster.cidr_block]
  }
}

resource "aws_security_group" "nodes" {
  name   = "${var.name}-nodes"
  vpc_id = aws_vpc.cluster.id

  dynamic "ingress" {
    for_each = { 2379 = var.client_cidrs, 2380 = [], 50000 = var.operator_cidrs }
    content {
      protocol    = "tcp"
      from_port   = ingress.key
      to_port     = ingress.key
      self        = true
      cidr_blocks = ingress.value
    }
  }

  # Pods reach the `kubernetes` service at the nodes' own addresses, so clients are admitted here too.
  dynamic "ingress" {
    for_each = var.load_balancer ? [local.api_port] : []
    content {
      protocol        = "tcp"
      from_port       = ingress.value
      to_port         = ingress.value
      security_groups = [aws_security_group.api.id]
      cidr_blocks     = var.api_cidrs
    }
  }

  dynamic "egress" {
    for_each = var.load_balancer ? [local.api_port] : []
    content {
      protocol        = "tcp"
      from_port       = egress.value
      to_port         = egress.value
      security_groups = [aws_security_group.api.id]
    }
  }

  dynamic "egress" {
    for_each = [2379, 2380, 50000]
    content {
      protocol  = "tcp"
      from_port = egress.value
      to_port   = egress.value
      self      = true
    }
  }

  egress {
    protocol        = "tcp"
    from_port       = 443
    to_port         = 443
    security_groups = [aws_security_group.endpoints.id]
    prefix_list_ids = [aws_vpc_endpoint.s3.prefix_list_id]
  }
}

# Configs and snapshots

resource "aws_s3_bucket" "cluster" {
  bucket = var.bucket

  lifecycle {
    prevent_destroy = true
  }
}

resource "aws_s3_bucket_public_access_block" "cluster" {
  bucket                  = aws_s3_bucket.cluster.id
  block_public_acls       = true
  block_public_policy     = true
  ignore_public_acls      = true
  restrict_public_buckets = true
}

resource "aws_s3_bucket_lifecycle_configuration" "cluster" {
  bucket = aws_s3_bucket.cluster.id

  rule {
    id     = "abort-incomplete-uploads"
    status = "Enabled"
    filter {
      prefix = "snapshots/"
    }
    abort_incomplete_multipart_upload {
      days_after_initiation = 1
    }
  }
}

# User data pins its config by SHA-256, so each revision has its own key, and an old one stays until no instance uses it.
resource "aws_s3_object" "config" {
  for_each = fileset(path.module, "configs/*.yaml")

  bucket      = aws_s3_bucket_public_access_block.cluster.bucket
  key         = each.key
  source      = "${path.module}/${each.key}"
  source_hash = filesha256("${path.module}/${each.key}")
}

# The nodes' role

resource "aws_iam_role" "node" {
  name = "${var.name}-node"
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "ec2.amazonaws.com" } }]
  })
}

resource "aws_iam_role_policy" "node" {
  role = aws_iam_role.node.id
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      {
        # These two cannot be limited to a resource.
        Effect    = "Allow"
        Action    = ["ec2:DescribeInstances", "autoscaling:DescribeAutoScalingInstances"]
        Resource  = "*"
        Condition = { StringEquals = { "aws:RequestedRegion" = var.region } }
      },
      {
        Effect   = "Allow"
        Action   = "autoscaling:CompleteLifecycleAction"
        Resource = local.group_arn
      },
      {
        Effect   = "Allow"
        Action   = "s3:GetObject"
        Resource = "${aws_s3_bucket.cluster.arn}/configs/*"
      },
      {
        Effect    = "Allow"
        Action    = "s3:ListBucket"
        Resource  = aws_s3_bucket.cluster.arn
        Condition = { StringLike = { "s3:prefix" = "snapshots/*" } }
      },
      {
        Effect   = "Allow"
        Action   = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
        Resource = "${aws_s3_bucket.cluster.arn}/snapshots/*"
      },
    ]
  })
}

resource "aws_iam_instance_profile" "node" {
  name = "${var.name}-node"
  role = aws_iam_role.node.name
}

# The nodes

resource "aws_launch_template" "node" {
  name                   = var.name
  image_id               = var.ami
  instance_type          = var.instance_type
  user_data              = sensitive(filebase64(var.user_data_file))
  vpc_security_group_ids = [aws_security_group.nodes.id]

  iam_instance_profile {
    arn = aws_iam_instance_profile.node.arn
  }

  metadata_options {
    http_endpoint               = "enabled"
    http_tokens                 = "required"
    http_put_response_hop_limit = 1
  }

  block_device_mappings {
    device_name = "/dev/xvda"
    ebs {
      volume_type           = "gp3"
      volume_size           = 20
      encrypted             = true
      delete_on_termination = true
    }
  }

  tag_specifications {
    resource_type = "instance"
    tags          = { cluster = var.name, Name = var.name }
  }
}

resource "aws_autoscaling_group" "nodes" {
  name                    = var.name
  min_size                = local.size
  desired_capacity        = local.size
  max_size                = local.size + 1
  vpc_zone_identifier     = aws_subnet.nodes[*].id
  default_instance_warmup = 300
  # Never "ELB". An API server fails when etcd has no quorum, and the group would then delete the disks that hold the data.
  health_check_type = "EC2"

  launch_template {
    id      = aws_launch_template.node.id
    version = aws_launch_template.node.latest_version
  }

  # With both bounds given as 100, Auto Scaling launches one instance and then terminates one.
  instance_maintenance_policy {
    min_healthy_percentage = 100
    max_healthy_percentage = 100
  }

  instance_refresh {
    strategy = "Rolling"
    preferences {
      min_healthy_percentage = 100
      max_healthy_percentage = 100
      skip_matching          = true
      # Auto Scaling cannot see etcd's health. The pause after the first instance is the time to cancel a bad roll.
      checkpoint_percentages = [floor(100 / local.size), 100]
      checkpoint_delay       = 1800
    }
  }

  depends_on = [aws_iam_role_policy.node, aws_s3_object.config, aws_vpc_endpoint.api]

  lifecycle {
    prevent_destroy = true

    precondition {
      condition     = length(aws_s3_object.config) > 0
      error_message = "Copy controlplane.yaml into configs/, under the name that --config-url gave it."
    }
  }
}

# The agent knows the hook by this name. It sends no heartbeats, so the timeout is the longest that AWS allows.
resource "aws_autoscaling_lifecycle_hook" "quorumd" {
  name                   = "quorumd"
  autoscaling_group_name = aws_autoscaling_group.nodes.name
  lifecycle_transition   = "autoscaling:EC2_INSTANCE_TERMINATING"
  heartbeat_timeout      = 7200
  default_result         = "ABANDON"
}

# The control-plane endpoint

# This stays without the load balancer. Terraform would try to delete it while the nodes' rules still name it.
resource "aws_security_group" "api" {
  name   = "${var.name}-api"
  vpc_id = aws_vpc.cluster.id

  # The nodes are given by their subnets, since two groups whose inline rules name each other are a cycle.
  ingress {
    protocol    = "tcp"
    from_port   = local.api_port
    to_port     = local.api_port
    cidr_blocks = setunion(var.api_cidrs, aws_subnet.nodes[*].cidr_block)
  }

  egress {
    protocol    = "tcp"
    from_port   = local.api_port
    to_port     = local.api_port
    cidr_blocks = aws_subnet.nodes[*].cidr_block
  }
}

# It and its target group are named by a tag, since their names allow less than var.name does.
resource "aws_lb" "api" {
  count = var.load_balancer ? 1 : 0

  load_balancer_type = "network"
  internal           = true
  subnets            = aws_subnet.nodes[*].id
  security_groups    = [aws_security_group.api.id]
  tags               = { Name = "${var.name}-api" }
  # A zone has one node, and none while that is replaced.
  enable_cross_zone_load_balancing = true
}

resource "aws_lb_target_group" "api" {
  count = var.load_balancer ? 1 : 0

  vpc_id   = aws_vpc.cluster.id
  protocol = "TCP"
  port     = local.api_port
  tags     = { Name = "${var.name}-api" }
  # With the client's address preserved, a node's connection hangs whenever it is sent back to that node.
  preserve_client_ip = false
  # Draining comes before the termination hook, and a watch never ends by itself.
  deregistration_delay   = 30
  connection_termination = true

  # An API server without anonymous access would fail an HTTP check.
  health_check {
    protocol            = "TCP"
    interval            = 10
    healthy_threshold   = 2
    unhealthy_threshold = 2
  }
}

# Add no listener on 2379, 2380 or 50000. Agents probe those ports of the endpoint, and a listener on etcd's vetoes founding.
resource "aws_lb_listener" "api" {
  count = var.load_balancer ? 1 : 0

  load_balancer_arn = aws_lb.api[0].arn
  protocol          = "TCP"
  port              = local.api_port

  default_action {
    type             = "forward"
    target_group_arn = aws_lb_target_group.api[0].arn
  }
}

# As a resource of its own, this is undone before the target group is deleted. A group that names a deleted one cannot launch.
resource "aws_autoscaling_attachment" "api" {
  count = var.load_balancer ? 1 : 0

  autoscaling_group_name = aws_autoscaling_group.nodes.name
  lb_target_group_arn    = aws_lb_target_group.api[0].arn
}

# The zone is the one name, so that it hides no other.
resource "aws_route53_zone" "api" {
  count = var.load_balancer ? 1 : 0

  name = local.api_host

  vpc {
    vpc_id = aws_vpc.cluster.id
  }

  # Other VPCs may be associated with it from outside.
  lifecycle {
    ignore_changes = [vpc]
  }
}

resource "aws_route53_record" "api" {
  count = var.load_balancer ? 1 : 0

  zone_id = aws_route53_zone.api[0].zone_id
  name    = local.api_host
  type    = "A"

  alias {
    name                   = aws_lb.api[0].dns_name
    zone_id                = aws_lb.api[0].zone_id
    evaluate_target_health = false
  }
}

output "endpoint" {
  description = "For `cluster.controlPlane.endpoint`. It is null without the load balancer."
  value       = var.load_balancer ? "https://${local.api_host}:${local.api_port}" : null
}
