"""evoprune"""
